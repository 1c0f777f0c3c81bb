"""llama.cpp as a peer: our weights written as a GGUF, and its C interface driven with no sampler or tokenizer.

It is no dependency of the project. Build it for this processor, since ready-made builds are several times slower:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf
"""

import ctypes
import logging
import time

import gguf
import llama_cpp
import numpy as np
import torch

from cov_engine.lvm.config import EMBEDDING, HEAD

TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


def write_ggufs(weights, folder):
    """F16.gguf, and llama.cpp's own quantisations of it."""
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    config, source = weights.config, folder / "F16.gguf"
    if source.exists():
        return
    writer = gguf.GGUFWriter(source, "llama")
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.mlp)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_vocab_size(config.vocabulary)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name in {*config.shapes(), f"{EMBEDDING}.weight", f"{HEAD}.weight"}:
        tensor = weights.read([name])[0]
        if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbours, not the halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, config.head_size // 2)).transpose(1, 2).flatten(0, 2)
        tensor = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for name, kind in TYPES.items():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = kind
        if llama_cpp.llama_model_quantize(bytes(source), bytes(folder / f"{name}.gguf"), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantise {source} to {name}")


class Peer:
    def __init__(self, path, flash=True, rows=512):
        threads = torch.get_num_threads()
        self._llama = llama_cpp.Llama(
            str(path),
            n_ctx=2048,
            n_batch=2048,
            n_ubatch=rows,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
        )

    def _feed(self, tokens, start, every=False):
        """The logits of the last token, or of every one."""
        llama, batch = self._llama, self._llama._batch
        if not start:
            llama._ctx.kv_cache_clear()
        batch.set_batch(tokens, start, every)
        llama._ctx.decode(batch)
        return np.ctypeslib.as_array(llama._ctx.get_logits(), (len(tokens) if every else 1, llama.n_vocab()))

    def logits(self, tokens):
        return torch.stack([torch.tensor(self._feed(row, 0, every=True)) for row in tokens.tolist()])

    def time(self, prompt, count):
        """Seconds of prefill and of greedy decoding."""
        started = time.perf_counter()
        token = int(self._feed(prompt[0].tolist(), 0).argmax())
        prefilled = time.perf_counter()
        for position in range(prompt.shape[1], prompt.shape[1] + count - 1):
            token = int(self._feed([token], position).argmax())
        return prefilled - started, time.perf_counter() - prefilled
