"""A small Llama whose `StaticCache` is in its buffers, and a way to keep those on IREE's device."""

import torch
from transformers import LlamaConfig, LlamaModel, StaticCache


class CachedLlama(torch.nn.Module):
    def __init__(self, length, hidden=256, layers=2):
        super().__init__()
        sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": hidden}
        config = LlamaConfig(vocab_size=128, hidden_size=hidden, num_hidden_layers=layers, **sizes)
        self.model, self.cache = LlamaModel(config).eval(), StaticCache(config, length)
        self.cache.early_initialization(1, 2, hidden // 4, torch.float32, "cpu")
        for k, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{k}", getattr(layer, name))

    def state(self):
        """The mutated buffers, in the order of the function's arguments."""
        return list(self.buffers(recurse=False))

    def seek(self, start):
        """Points the cache at the buffers, which tracing replaces, and moves it to `start`."""
        for k, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                setattr(layer, name, getattr(self, f"{name}{k}"))
            layer.cumulative_length.copy_(start)

    def forward(self, ids, start):
        self.seek(start)
        return self.model(ids, past_key_values=self.cache).last_hidden_state


class CacheUpdate(CachedLlama):
    """Only what fills the cache. Attention reads all of a static cache, so its time must grow."""

    def forward(self, ids, start):
        self.seek(start)
        hidden = self.model.embed_tokens(ids)
        for k, layer in enumerate(self.model.layers):
            projections = layer.self_attn.k_proj, layer.self_attn.v_proj
            heads = (each(hidden).unflatten(2, (2, -1)).transpose(1, 2) for each in projections)
            self.cache.update(*heads, k)
        return hidden


def on_iree(text, state):
    """A function of the user's arguments, and the device arrays that are passed after those."""
    import iree.compiler
    import iree.runtime as rt

    flags = ["--iree-llvmcpu-target-cpu=host"]
    binary = iree.compiler.compile_str(text, target_backends=["llvm-cpu"], extra_args=flags)
    config = rt.Config("local-sync")
    main = rt.load_vm_module(rt.VmModule.copy_buffer(config.vm_instance, binary), config).main
    held = [rt.asdevicearray(config.device, x.numpy()) for x in state]

    def run(*args):
        result, *held[:] = main(*(x.numpy() for x in args), *held)
        return result.to_host()

    return run, held
