"""What a site would otherwise run in its own process, for each kind of model. As a program, one of them behind HTTP.

python -m benchmarks.peers.runtimes embed|speech|see THREADS --port PORT
"""

import asyncio
import base64
import io
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from aiohttp import web
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.servers import MODELS, PEERS
from tests.support.media import samples_of

ONNX_MINILM = "Xenova/all-MiniLM-L6-v2"


def openvino_generator(gguf, threads):
    """It gives a scenario's figures under the names that `substrate bench` has for them."""
    os.environ["CI"] = "true"  # or it sends telemetry
    import openvino_genai

    batching = openvino_genai.SchedulerConfig()
    batching.enable_prefix_caching, batching.max_num_batched_tokens, batching.cache_size = False, 512, 2
    pipeline = openvino_genai.LLMPipeline(str(gguf), "CPU", scheduler_config=batching, INFERENCE_NUM_THREADS=threads)

    def generate(prompts, max_tokens):
        started = time.perf_counter()
        metrics = pipeline.generate(
            prompts, max_new_tokens=max_tokens, ignore_eos=True, do_sample=False, apply_chat_template=False
        ).perf_metrics
        elapsed_s, first_token_s = time.perf_counter() - started, metrics.get_ttft().mean / 1000
        return {
            "prompt_tokens_per_s": metrics.get_num_input_tokens() / first_token_s,
            "stream_tokens_per_s": (max_tokens - 1) / (elapsed_s - first_token_s),
            "output_tokens_per_s": len(prompts) * max_tokens / elapsed_s,
        }

    return generate


def onnx_embedder(threads, file="model.onnx"):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MINILM, f"onnx/{file}"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_MINILM, "tokenizer.json"))
    tokenizer.no_padding()

    def embed(texts):
        """The texts are of one length, so it pays for no padding."""
        ids = np.array([each.ids for each in tokenizer.encode_batch_fast(texts)])
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        means = session.run(None, given)[0].mean(axis=1)
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    return embed


def faster_whisper_transcriber(threads):
    """It gets the work that Substrate does: greedy decoding, with no timestamps."""
    from faster_whisper import WhisperModel

    if not (folder := PEERS / "whisper-tiny-ctranslate2").exists():
        from ctranslate2.converters import TransformersConverter

        files = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(MODELS["speech"], copy_files=files).convert(str(folder), quantization="int8")
    model = WhisperModel(str(folder), device="cpu", compute_type="int8", cpu_threads=threads)

    def transcribe(wav, language=None):
        samples = samples_of(io.BytesIO(wav)).astype(np.float32) / 32768
        segments, _ = model.transcribe(samples, language, beam_size=1, temperature=0, without_timestamps=True)
        return "".join(segment.text for segment in segments)

    return transcribe


def transformers_reader(threads):
    import torch
    import transformers

    torch.set_num_threads(threads)
    processor = transformers.AutoProcessor.from_pretrained(MODELS["see"], do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODELS["see"], dtype=torch.float32)

    def read(body):
        picture, question = body["messages"][0]["content"]
        image = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2])))
        messages = [{"role": "user", "content": [{"type": "image"}, question]}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        given = processor(text=prompt, images=[image], return_tensors="pt")
        return processor.decode(model.generate(**given, max_new_tokens=body["max_tokens"], do_sample=False)[0])

    return read


def main(kind, threads, _, port):
    make = {"embed": onnx_embedder, "speech": faster_whisper_transcriber, "see": transformers_reader}[kind]
    run, one_at_a_time = make(int(threads)), ThreadPoolExecutor(1)

    async def handle(request):
        given = (await request.post())["file"].file.read() if kind == "speech" else await request.json()
        given = [given["input"]] if kind == "embed" else given
        result = await asyncio.get_running_loop().run_in_executor(one_at_a_time, run, given)
        return web.json_response(result.tolist() if kind == "embed" else result)

    async def ready(_):
        return web.Response()

    app = web.Application()
    app.add_routes([web.get("/", ready), web.post("/{path:.*}", handle)])
    web.run_app(app, host="127.0.0.1", port=int(port), access_log=None, handler_cancellation=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
