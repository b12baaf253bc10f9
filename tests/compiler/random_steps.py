"""Seeded steps of any program, with all that a request can steer. They run plainly, and under the sanitizers.

The sanitizers see a kernel that leaves its buffers. One that strays inside them shows as a difference: a span must
give the same bits in company, paused and on a scratch full of NaN, as it gives alone and in pieces.
"""

import asyncio
import random
from dataclasses import replace

import numpy as np

from substrate.backends.contract import SampleRequest, Span, TokenFeed
from substrate.core.generation import Sampling
from tests.support.programs import log_softmax, visible

PAGES = 600
_SHARED_PAGES = 20  # which are only read, by any span and in any order, as a cached prefix is
_ODD_INDICES = [-(2**31), -2, -1, 0, 1, 15, 16, 21, 255, 257, 2047, 2048, PAGES, 2**31 - 17, 2**31 - 1]
_ODD_FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e19, 1e-45]


class RandomSteps:
    def __init__(self, device, program, seed, adapters=(), rows=None):
        """A step has up to so many `rows`."""
        self.device, self.program, self.limits, self.adapters = device, program, program.limits, [None, *adapters]
        self.random, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.rows = min(max(rows or self.limits.max_rows, self.limits.row_stride), self.limits.max_rows)
        self._fill(program.cache)

    async def check_company(self):
        spans, cache = self._spans(), self.program.cache
        before = cache and cache.bytes.copy()
        alone = [replace(span, cross_kv=self._copy(span.cross_kv)) for span in spans]
        output, sampled = await self._run(spans, disturbed=True)
        for request, logits, pick in zip(
            (request for span in spans for request in span.requests), output, sampled, strict=False
        ):
            _check_sampled(request, logits, pick)
        if cache:
            written = [page for span in spans for page in self._written(span)]
            changed = (cache.bytes != before).reshape(PAGES, -1).any(axis=1)
            assert set(np.flatnonzero(changed)) <= set(written)
            after, cache.bytes[:] = cache.bytes.copy(), before
        results = [await self._run([piece]) for span in alone for piece in self._pieces(span)]
        np.testing.assert_array_equal(output, np.vstack([output[:0], *(each for each, _ in results)]))
        assert sampled == [pick for _, each in results for pick in each]
        assert not cache or np.array_equal(cache.bytes, after)
        for span, own in zip(spans, alone, strict=True):
            assert not span.cross_kv or np.array_equal(span.cross_kv.bytes, own.cross_kv.bytes)

    async def check_repeats(self):
        """A repeated step, paused at random, against single steps. Returns how many steps it took."""
        cache, pages = self.program.cache, iter(self.random.sample(range(_SHARED_PAGES, PAGES), 100))
        spans = [self._span(1, pages, 0) for _ in range(self.random.choice([1, 1, 2, 5]))]
        spans = [replace(span, features=None, requests=[self._request(0)]) for span in spans]
        feeds = [
            TokenFeed(self.noise.random(20).tolist(), range(self.random.choice([0, 9])), span.tokens * 3, match)
            for span in spans
            for match in [self.random.choice([0, 2, 3, 30])]
        ]
        before, step = cache.bytes.copy(), self.program.prepare_repeated(spans, feeds)
        while not step.ended:
            running = asyncio.create_task(self.device.run(step))
            await asyncio.sleep(0)
            sum(range(self.random.randrange(100_000)))
            self.device.pause()
            await running
        after, cache.bytes[:] = cache.bytes.copy(), before
        for index in range(step.steps):
            _, sampled = await self._run(spans)
            assert sampled == step.sampled(index)
            spans = [
                replace(span, tokens=[each.token], position=span.position + 1, requests=[request])
                for span, each, feed in zip(spans, sampled, feeds, strict=True)
                for request in [replace(span.requests[0], uniform=feed.uniforms[index])]
            ]
        assert np.array_equal(cache.bytes, after)
        step.free()
        return step.steps

    async def check_any_weights(self):
        """The numbers mean nothing, but every token exists."""
        _, sampled = await self._run(self._spans())
        assert all(-1 <= pick.token < self.program.width for pick in sampled)
        assert all(0 <= token < self.program.width for pick in sampled for token, _ in pick.alternatives)

    async def check_odd_indices(self, count):
        """Each step has one number that may be out of range. It is refused, or else it is harmless."""
        spans, refused = self._spans(rows=4 * self.limits.row_stride) or self._spans(), 0
        for _ in range(count if spans else 0):
            place = self.random.randrange(len(spans))
            try:
                await self._run([*spans[:place], self._spoiled(spans[place]), *spans[place + 1 :]])
            except ValueError as error:
                assert "out of range" in str(error)
                refused += 1
        return refused

    async def _run(self, spans, disturbed=False):
        step = self.program.prepare(spans)
        if disturbed:
            step._space.scratch.bytes[:] = self.random.choice([0xFF, 0x7F, 0x80])
            for _ in range(self.random.randrange(4)):
                running = asyncio.create_task(self.device.run(step))
                await asyncio.sleep(0)
                sum(range(self.random.randrange(50_000)))
                self.device.pause()
                if await running:
                    break
                if self.random.random() < 0.3:
                    step.free()
                    step = self.program.prepare(spans)
        assert step.ended or await self.device.run(step)
        results = step.output(), step.sampled()
        step.free()
        return results

    def _spans(self, rows=None):
        limits, pick = self.limits, self.random.choice
        left = (rows or pick([self.rows, self.random.randint(0, self.rows)])) // limits.row_stride
        longest = min(pick([1, 5, 20, 70, left]), limits.context // limits.row_stride)
        pages = iter(self.random.sample(range(_SHARED_PAGES, PAGES), PAGES - _SHARED_PAGES))
        spans, requests = [], limits.max_samples
        while left and len(spans) < 64:
            left -= (length := min(pick([longest, self.random.randint(1, longest)]), left))
            spans.append(span := self._span(length * limits.row_stride, pages, requests))
            requests -= len(span.requests)
        return spans

    def _span(self, rows, pages, most_requests):
        limits, pick = self.limits, self.random.choice
        tokens = [
            pick([0, limits.tokens - 1, 259 % limits.tokens, self.random.randrange(limits.tokens)]) for _ in range(rows)
        ]
        span = Span(
            tokens,
            features=self._features(rows) if limits.needs_features or (limits.features and pick([0, 1])) else None,
            cross_kv=self._fill(self.program.new_cross_kv()) if limits.cross_kv_bytes else None,
            second_segment=pick([0, 1, rows // 2, rows, 2**31 - 1]),
            cross_filled=pick([1, limits.max_cross_filled, self.random.randint(1, limits.max_cross_filled)])
            if limits.max_cross_filled
            else 0,
            adapter=pick(self.adapters),
            is_long=pick([False, True]),
        )
        if not limits.decodes:
            return span
        last = limits.context - rows
        position = min(pick([0, 0, 15, 16, 127, self.random.randrange(300), last if rows < 8 else 128]), last)
        tables = len(limits.windows)
        table = [self.random.randrange(_SHARED_PAGES) for _ in range(position // 16 * tables)]
        table += [next(pages) for _ in range(position // 16 * 16, position + rows, 16) for _ in range(tables)]
        drawn = sorted(self.random.choices(range(rows), k=min(pick([0, 1, 1, 3, rows]), most_requests)))
        table = visible(self.program, table, position)
        return replace(span, position=position, pages=table, requests=list(map(self._request, drawn)))

    def _features(self, rows):
        dtype, width = self.limits.features
        if dtype == "uint8":
            return self.noise.integers(256, size=(rows, width), dtype=np.uint8)
        features = self.noise.standard_normal((rows, width), np.float32)
        for _ in range(self.random.choice([0, 0, 1, 2, width])):
            features[self.random.randrange(rows), self.random.randrange(width)] = self.random.choice(_ODD_FLOATS)
        return features

    def _request(self, row):
        width, pick = self.program.width, self.random.choice
        sampling = Sampling(
            temperature=pick([0, 0, 1e-300, 1e-45, 1e-6, 0.7, 2]),
            top_k=pick([0, 1, 5, width - 1, width, 2**31 - 1]),
            top_p=pick([0, 1e-45, 0.5, 1 - 2**-24, 1, 1]),
            min_p=pick([0, 0, 1e-45, 0.1, 1]),
            repetition_penalty=pick([0.01, 1, 1.3, 100]),
        )
        biased = self.random.sample(range(width), min(pick([0, 0, 1, 9, width]), width))
        allowed = np.packbits(self.noise.random(-(-width // 32) * 32) < pick([0, 0.01, 0.5, 1])).view(np.uint32)
        return SampleRequest(
            row,
            sampling,
            uniform=pick([0, 1 - 2**-24, 1 - 2**-53, self.random.random()]),
            biases=[(token, pick([True, False]), pick([0, -100, 100, 0.5, -1e6])) for token in biased],
            given=pick([None, None, None, 0, width - 1]),
            alternatives=pick([None, 0, 1, 20]),
            banned=[range(*sorted(self.random.choices(range(width + 1), k=2))) for _ in range(pick([0, 0, 1, 3]))],
            bloc=pick([0, 0, 0, width // 2, width - 1]),
            allowed=pick([None, allowed]),
        )

    def _spoiled(self, span):
        odd, pick = self.random.choice(_ODD_INDICES), self.random.choice

        def with_odd(values):
            place = self.random.randrange(len(values) or 1)
            return [*values[:place], odd, *values[place + 1 :]]

        request = (
            replace(
                self._request(0),
                **pick(
                    [
                        *({name: odd} for name in ("given", "alternatives", "bloc")),
                        *(
                            {"row": odd // 2},
                            {"biases": [(odd, True, 1)]},
                            {"banned": [range(odd, odd + pick([1, 300]))]},
                        ),
                        {"allowed": np.ones(self.program.width // 32 - 1, np.uint32)[: max(odd, 0)]},
                    ]
                ),
            )
            if self.limits.decodes and self.program.width > 32
            else SampleRequest(0, Sampling())
        )
        return replace(
            span,
            **pick(
                [
                    *({name: odd} for name in ("position", "second_segment", "cross_filled")),
                    *({name: None} for name in ("features", "cross_kv")),
                    *({"tokens": with_odd(span.tokens)}, {"tokens": span.tokens[1:]}, {"tokens": span.tokens * 300}),
                    *(
                        {"pages": with_odd(span.pages)},
                        {"pages": span.pages[:-1]},
                        {"requests": [request]},
                        {"requests": [request]},
                    ),
                ]
            ),
        )

    def _pieces(self, span):
        """A decoder's span in two."""
        cut = self.random.randrange(len(span.tokens)) if self.limits.decodes else 0
        for start, end in [(0, cut), (cut, len(span.tokens))][not cut :]:
            requests = [
                replace(request, row=request.row - start) for request in span.requests if start <= request.row < end
            ]
            features = None if span.features is None else span.features[start:end].copy()
            yield replace(
                span,
                tokens=span.tokens[start:end],
                position=span.position + start,
                requests=requests,
                features=features,
            )

    def _written(self, span):
        return span.pages[span.position // 16 * len(self.limits.windows) :]

    def _fill(self, memory):
        """With what other sequences have left."""
        if memory:
            halves = memory.bytes.view(np.float16)
            halves[:] = np.resize(self.noise.standard_normal(10_007).astype(np.float16), len(halves))
        return memory

    def _copy(self, memory):
        if memory:
            (copy := self.program.new_cross_kv()).bytes[:] = memory.bytes
            return copy
        return None


def _check_sampled(request, logits, pick):
    if not np.isfinite(logits).all():
        assert pick.token == -1
        return
    assert 0 <= pick.token < len(logits)
    if request.alternatives is not None:
        logprobs, order = log_softmax(logits), np.argsort(-logits, kind="stable")[: request.alternatives]
        assert [token for token, _ in pick.alternatives] == order.tolist()
        reported = [pick.logprob, *(logprob for _, logprob in pick.alternatives)]
        np.testing.assert_allclose(reported, logprobs[[pick.token, *order]], 1e-4, 1e-4 + 1e-6 * np.abs(logits).max())
    if request.given is not None:
        assert pick.token == request.given
    elif (shaped := _shaped(request, logits)).max() > -np.inf:  # else nothing may come, and any token will do
        assert shaped[pick.token] > -np.inf
        _check_cuts(request, shaped, pick.token)


def _shaped(request, logits):
    shaped, penalty = logits.copy(), np.float32(request.sampling.repetition_penalty)
    for token, repeated, bias in request.biases:
        x = shaped[token]
        shaped[token] = ((x / penalty if x > 0 else x * penalty) if repeated else x) + np.float32(bias)
    for tokens in request.banned:
        shaped[tokens.start : tokens.stop] = -np.inf
    if request.allowed is not None:
        shaped[np.unpackbits(request.allowed.view(np.uint8), count=len(shaped), bitorder="little") == 0] = -np.inf
    if request.bloc and np.logaddexp.reduce(shaped[request.bloc :], dtype=float) > shaped[: request.bloc].max():
        shaped[: request.bloc] = -np.inf
    return shaped.astype(float)


def _check_cuts(request, shaped, token):
    sampling, slack = request.sampling, 1e-4
    if not (temperature := float(np.float32(sampling.temperature))):
        assert token == shaped.argmax()
        return
    weights = np.exp((shaped - shaped.max()) / temperature)
    better = weights > weights[token] * (1 + slack)
    assert weights[token] > 0 and weights[token] >= sampling.min_p * (1 - slack)
    assert better.sum() < (sampling.top_k or len(shaped))
    assert weights[better].sum() <= sampling.top_p * weights.sum() * (1 + slack)
