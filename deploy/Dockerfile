# From the repository's root: docker build --file deploy/Dockerfile --tag substrate:0.2.0 .
FROM python:3.11-slim-bookworm AS build
# Detection and segmentation need "server,convert". Voices need "server,speech", which brings code under the GPL.
ARG EXTRAS=server
COPY pyproject.toml README.md /source/
COPY src /source/src
RUN python -m venv /opt/substrate && /opt/substrate/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM python:3.11-slim-bookworm
RUN groupadd --gid 10001 substrate \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/substrate --no-create-home substrate \
    && install --directory --owner 10001 --group 10001 --mode 700 /var/lib/substrate
COPY --from=build /opt/substrate /opt/substrate
ENV PATH=/opt/substrate/bin:$PATH \
    XDG_DATA_HOME=/var/lib/substrate/data \
    XDG_CACHE_HOME=/var/lib/substrate/cache \
    XDG_STATE_HOME=/var/lib/substrate/state
USER 10001:10001
WORKDIR /var/lib/substrate
VOLUME /var/lib/substrate
EXPOSE 8000 8001
ENTRYPOINT ["substrate", "serve", "--host", "0.0.0.0"]
