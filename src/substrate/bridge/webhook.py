"""Delivers over HTTP, signed as Standard Webhooks specifies."""

import base64
import hmac
import time
from typing import cast

import aiohttp
from yarl import URL

from substrate.bridge.destination import CONNECT_S, REPLY_S, Blame, DeliveryError, why_unreached
from substrate.bridge.outbox import Delivery
from substrate.bridge.routes import SECRET_PREFIX, Route

_OF_THE_ROUTE = 401, 403, 404, 405, 408, 410, 429


class Webhook:
    def __init__(self, route: Route) -> None:
        url, self._key = URL(route.url), base64.b64decode((route.secret or "").removeprefix(SECRET_PREFIX))
        self._url, login = url.with_user(None), f"{url.user or ''}:{url.password or ''}"
        headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login != ":" else {}
        timeout = aiohttp.ClientTimeout(total=REPLY_S, connect=CONNECT_S)
        self._session = aiohttp.ClientSession(headers=headers, timeout=timeout, cookie_jar=aiohttp.DummyCookieJar())

    async def send(self, delivery: Delivery) -> None:
        try:
            # A redirect would take results to a place that no admin has declared.
            posting = self._session.post(
                self._url, data=delivery.body, headers=self._head(delivery), allow_redirects=False
            )
            async with posting as reply:
                status, wait = reply.status, reply.headers.get("Retry-After", "")
        except aiohttp.ClientConnectorCertificateError as error:
            untrusted = cast(OSError, error.certificate_error)
            raise DeliveryError(why_unreached(error.host, error.port, untrusted), "connection") from None
        except aiohttp.ClientConnectorError as error:
            raise DeliveryError(why_unreached(error.host, error.port, error.os_error), "connection") from None
        except aiohttp.ConnectionTimeoutError:
            raise DeliveryError(f"no connection in {CONNECT_S:g} s", "connection") from None
        except TimeoutError:
            raise DeliveryError(f"the webhook did not answer in {REPLY_S:g} s", "unclear") from None
        except aiohttp.ClientError:
            raise DeliveryError("the webhook hung up, or gave no reply in HTTP", "unclear") from None
        if not 200 <= status < 300:
            reason = f"the webhook answered {status}" + "; redirects are not followed" * (300 <= status < 400)
            blame: Blame = "result" if 400 <= status < 500 and status not in _OF_THE_ROUTE else "unclear"
            raise DeliveryError(reason, blame, float(wait) if wait.isdecimal() else 0)

    async def close(self) -> None:
        await self._session.close()

    def _head(self, delivery: Delivery) -> dict[str, str]:
        signed = hmac.new(self._key, f"{delivery.id}.{(now := int(time.time()))}.".encode(), "sha256")
        signed.update(delivery.body)
        return {
            "Content-Type": "application/json",
            "webhook-id": delivery.id,
            "webhook-timestamp": str(now),
            "webhook-signature": f"v1,{base64.b64encode(signed.digest()).decode()}",
        }
