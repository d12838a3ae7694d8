"""Files of steering vectors, and the plain hook that they stand for."""

import contextlib

import gguf
import safetensors.torch
import torch


def directions(*layers, width=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {layer: torch.randn(width, generator=generator) for layer in layers}


def save(path, vectors):
    """A .gguf file is laid out as repeng and llama.cpp's cvector-generator write it."""
    tensors = {f"direction.{layer}": vector for layer, vector in vectors.items()}
    if not str(path).endswith(".gguf"):
        safetensors.torch.save_file(tensors, path)
        return str(path)
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    writer.add_uint32("controlvector.layer_count", len(tensors))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


@contextlib.contextmanager
def hooked(layers, vectors, scale=1):
    """What a user would write by hand."""

    def adding(vector):
        def hook(module, inputs, output):
            if isinstance(output, tuple):
                return output[0] + scale * vector, *output[1:]
            return output + scale * vector

        return hook

    with contextlib.ExitStack() as hooks:
        for layer, vector in vectors.items():
            hooks.enter_context(layers[layer].register_forward_hook(adding(vector)))
        yield
