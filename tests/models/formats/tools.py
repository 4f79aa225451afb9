"""Rewrites a checkpoint in a quantized format, with the packers of compressed-tensors, AutoRound and transformers.

Scales are found by rounding to nearest. Each writer also gives the floats that its tool reads back, the oracle.
"""

import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

# What quantizers leave alone: tables, routers, and matrices of a few rows.
LEFT_ALONE = r"embed_tokens|embeddings|^shared|lm_head|relative_attention|\.gate\.|router|expert_gate|in_proj_[ab]\."
_STACKS = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}


def quantized_checkpoint(source, folder, writer, left_alone=LEFT_ALONE, stacked=False):
    """Gives the quantized folder, and one with the same weights in float32. Experts go one by one, unless `stacked`."""
    tensors, config = load_file(Path(source) / "model.safetensors"), json.loads(Path(source, "config.json").read_text())
    if not stacked:
        tensors = _one_by_one(tensors)
    stored, floats = {}, {}
    for name, values in tensors.items():
        wanted = values.ndim > 1 and not re.search(rf"conv1d|conv\.weight|bias|{left_alone}", name)
        parts, floats[name] = (wanted and writer.write(name, values)) or ({name: values}, values)
        stored |= parts
    assert stored.keys() != tensors.keys()
    config["dtype"] = "float32"
    return (
        _save(source, Path(folder) / "quantized", stored, config | {"quantization_config": writer.config}),
        _save(source, Path(folder) / "oracle", {name: values.float() for name, values in floats.items()}, config),
    )


def _save(source, folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    for file in Path(source).glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    save_file({name: values.clone().contiguous() for name, values in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _one_by_one(tensors):
    """As LLM Compressor and GPTQModel rewrite stacked experts."""
    result, interleaved = {}, any(name.endswith("_proj_bias") for name in tensors)
    for name, values in tensors.items():
        for old, new in _STACKS.items():
            name = name.replace(old, new) if values.ndim == 3 else name
        if not (found := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", name)):
            result[name] = values
            continue
        for number, own in enumerate(values):
            own = own.T if interleaved and not found[3] else own
            parts = [own] if found[2] == "down" else [own[::2], own[1::2]] if interleaved else own.chunk(2)
            for part, matrix in zip(found[2].split("_"), parts, strict=True):
                result[f"{found[1]}.{number}.{part}_proj.{'bias' if found[3] else 'weight'}"] = matrix.contiguous()
    return result


def _blocks(weight, rows, columns):
    """[blocks down, blocks across, weights of a block], with ragged blocks filled with zeros."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    return padded.unflatten(0, (-1, rows)).unflatten(2, (-1, columns)).transpose(1, 2).flatten(2)


def _input_order(name, inputs, shared):
    """Activation order. Matrices that read one input have the same, unless they are told not to."""
    seed = re.sub(r"\b([qkv]|gate|up)_proj|wi_[01]", "", name) if shared else name
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(sum(seed.encode())))


@dataclass
class CompressedTensors:
    """`groups` maps each target to a format and its weights' settings."""

    groups: dict
    ordered: bool = False
    activations: bool = False  # static scales for inputs and the cache

    @property
    def config(self):
        from compressed_tensors.quantization import QuantizationConfig

        formats = {format for format, _ in self.groups.values()}
        config = QuantizationConfig(
            config_groups={f"group_{n}": self._scheme(target) for n, target in enumerate(self.groups)},
            format=formats.pop() if len(formats) == 1 else "mixed-precision",
            quantization_status="compressed",
            ignore=["lm_head", "re:.*\\.gate$"],
            kv_cache_scheme={"type": "float"} if self.activations else None,
        )
        return json.loads(config.model_dump_json())

    def _scheme(self, target):
        from compressed_tensors.quantization import QuantizationScheme

        format, weights = self.groups[target]
        inputs = {"type": weights.get("type", "int")} if self.activations else None
        return QuantizationScheme(targets=[target], weights=weights, format=format, input_activations=inputs)

    def write(self, name, weight):
        from compressed_tensors.utils.match import match_targets

        module = name.removesuffix(".weight")
        kind = torch.nn.Embedding(1, 1) if "embed_tokens" in name else torch.nn.Linear(1, 1)
        scheme = self._scheme(match_targets(module, kind, self.groups)[0])
        if weight.ndim == 3:
            each = [self._write(name, own, scheme) for own in weight]
            state = {key: torch.stack([state[key] for state, _ in each]) for key in each[0][0]}
            floats = torch.stack([floats for _, floats in each])
        else:
            state, floats = self._write(name, weight, scheme)
        if self.activations:
            state["input_global_scale" if "weight_global_scale" in state else "input_scale"] = torch.ones(1)
        tensors = {f"{module}.{key}": values for key, values in state.items()}
        if self.activations and module.endswith((".k_proj", ".v_proj")):
            tensors[module.removesuffix("proj") + "scale"] = torch.ones(1)
        return tensors, floats

    def _write(self, name, weight, scheme):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        settings, (outputs, inputs) = scheme.weights, weight.shape
        compressor = BaseCompressor.get_value_from_registry(str(getattr(scheme.format, "value", scheme.format)))
        order = _input_order(name, inputs, shared=True) if self.ordered else torch.arange(inputs)
        block = {"tensor": (outputs, inputs), "channel": (1, inputs), "group": (1, settings.group_size)}
        block["tensor_group"] = block["group"]
        blocks = _blocks(weight[:, order], *block.get(settings.strategy, settings.block_structure))
        whole = (
            {"weight_global_scale": generate_gparam(weight.min(), weight.max())} if settings.group_size == 16 else {}
        )
        scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), settings, *whole.values())
        if settings.strategy == "tensor":
            scale, zero = scale[0], zero[0]
        plain = {"weight": weight[:, order], "weight_scale": scale, "weight_zero_point": zero}
        state = compressor.compress(plain | whole, scheme)
        exact = {"weight_scale": scale.float()} if state["weight_scale"].is_floating_point() else {}
        floats = compressor.decompress(state | exact, scheme)["weight"].float()
        if whole:  # its `decompress` rounds to bfloat16
            from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
            from compressed_tensors.quantization.lifecycle.forward import dequantize

            levels = unpack_fp4_from_uint8(state["weight_packed"], outputs, inputs, torch.float32)
            floats = dequantize(
                levels, state["weight_scale"].float(), args=settings, global_scale=whole["weight_global_scale"]
            )
        if self.ordered:  # the library no longer writes this: the codes go back to their columns, and keep their groups
            from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

            back, bits = order.argsort(), settings.num_bits
            codes = unpack_from_int32(state["weight_packed"], bits, weight.shape)[:, back]
            state |= {"weight_packed": pack_to_int32(codes, bits), "weight_g_idx": (back // settings.group_size).int()}
            floats = floats[:, back]
        return state, floats


def _rounding(weight, bits, group, symmetric):
    """Scales that float16 holds, and zeros: [outputs, groups]. No zero is 0, which AutoRound's GPTQ cannot store."""
    blocks, top = _blocks(weight.float(), 1, group), 2**bits - 1
    low, high = blocks.amin(2).clamp(max=0), blocks.amax(2).clamp(min=0)
    if symmetric:
        return (2 * torch.maximum(-low, high) / top).half().float(), torch.full_like(low, 2 ** (bits - 1))
    scales = ((high - low) / top).half().float()
    return scales, (-low / scales).round().clamp(1, top)


@dataclass
class Gptq:
    bits: int = 4
    group_size: int = 32
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"
    dynamic: dict = field(default_factory=dict)
    shared_order: bool = True

    @property
    def config(self):
        return {"quant_method": "gptq"} | {key: value for key, value in vars(self).items() if key != "shared_order"}

    def write(self, name, weight):
        from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

        module = name.removesuffix(".weight")
        key = next((key for key in self.dynamic if re.match(key[2:], module)), "+:")
        if key.startswith("-:"):
            return None
        own, (outputs, inputs) = SimpleNamespace(**vars(self) | self.dynamic.get(key, {})), weight.shape
        group = inputs if own.group_size == -1 else own.group_size
        order = _input_order(name, inputs, self.shared_order) if self.desc_act else torch.arange(inputs)
        scales, zeros = _rounding(weight[:, order], own.bits, group, own.sym)
        kind = (qlinear_torch_zp if self.checkpoint_format == "gptq" else qlinear_torch).QuantLinear
        wide = -(-outputs // 32) * 32  # its packer takes no other widths
        scales, zeros = (torch.cat([part, part[-1:].expand(wide - outputs, -1)]) for part in (scales, zeros))
        weight = torch.nn.functional.pad(weight.float(), (0, 0, 0, wide - outputs))

        def packed(weight, scales, zeros):
            weight = torch.nn.functional.pad(weight, (0, -inputs % group))  # nor a short last group
            layer = kind(own.bits, group, weight.shape[1], wide, False)
            layer.device = "cpu"
            layer.pack(SimpleNamespace(weight=weight, bias=None), scales, zeros, device="cpu")
            return layer.float()

        layer, back = packed(weight[:, order], scales, zeros), order.argsort()
        floats, groups = layer(torch.eye(inputs, layer.infeatures)).T[:, back], back // group
        if self.desc_act:  # its packer knows no such order: the codes go back to their columns, and keep their groups
            codes = (floats / scales[:, groups] + zeros[:, groups]).round()
            layer.qweight = packed(codes, torch.ones_like(scales), 0 * zeros).qweight
        tensors = {
            "qweight": layer.qweight[: inputs * own.bits // 32, :outputs],
            "qzeros": layer.qzeros[:, : -(-outputs * own.bits // 32)],
            "scales": layer.scales[:, :outputs].half(),
            "g_idx": groups.int(),
        }
        return {f"{module}.{key}": values for key, values in tensors.items()}, floats[:outputs]


@dataclass
class Awq:
    group_size: int = 32

    @property
    def config(self):
        return {"quant_method": "awq", "bits": 4, "group_size": self.group_size, "version": "gemm", "zero_point": True}

    def write(self, name, weight):
        from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

        linear = SimpleNamespace(
            weight=weight.float(), bias=None, in_features=weight.shape[1], out_features=len(weight)
        )
        scales, zeros = (part.T for part in _rounding(weight, 4, self.group_size, symmetric=False))
        layer = WQLinear_GEMM.from_linear(linear, 4, self.group_size, scales=scales, zeros=zeros, device="cpu")
        floats = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, self.group_size).T
        return {name.removesuffix("weight") + key: values for key, values in layer.state_dict().items()}, floats


@dataclass
class Fp8:
    block: tuple | None = (32, 32)
    scale_fmt: str = "float"

    @property
    def config(self):
        return self._settings().to_dict()

    def _settings(self):
        from transformers import FineGrainedFP8Config

        return FineGrainedFP8Config(weight_block_size=self.block, scale_fmt=self.scale_fmt)

    def write(self, name, weight):
        """transformers takes only whole blocks, so ragged ones are filled with zeros and cut again."""
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        quantizer, (outputs, inputs) = SimpleNamespace(quantization_config=self._settings()), weight.shape[-2:]
        rows, columns = self.block or (outputs, inputs)
        padded = torch.nn.functional.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
        tensors = Fp8Quantize(quantizer).convert({name: padded})
        floats = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
        return tensors | {name: tensors[name][..., :outputs, :inputs]}, floats[..., :outputs, :inputs]


class Mxfp4:
    """transformers packs only on a GPU. So compressed-tensors packs, and transformers reads back."""

    @property
    def config(self):
        from transformers import Mxfp4Config

        settings = Mxfp4Config(modules_to_not_convert=["model.layers.*.self_attn", "lm_head"]).to_dict()
        return settings | {"dequantize": True}  # or transformers would fetch kernels to run it

    def write(self, name, weight):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        if weight.ndim != 3:
            return None
        tensors, _ = CompressedTensors({"Linear": MXFP4}).write(name, weight.transpose(1, 2).contiguous())
        blocks, scales = tensors[f"{name}.weight_packed"].unflatten(2, (-1, 16)), tensors[f"{name}.weight_scale"]
        floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, floats


_POWERS = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
W4 = ("pack-quantized", {"num_bits": 4, "group_size": 32})
W4_ZEROS = ("pack-quantized", W4[1] | {"symmetric": False})
W8 = ("int-quantized", {"strategy": "channel"})
FP8 = ("float-quantized", {"type": "float", "strategy": "channel"})
MXFP4 = ("mxfp4-pack-quantized", _POWERS | {"num_bits": 4})
_E4M3 = {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}
NVFP4 = ("nvfp4-pack-quantized", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16} | _E4M3)
MXFP8 = ("mxfp8-quantized", _POWERS)


def every_linear(format, weights, **options):
    return CompressedTensors({"Linear": (format, weights)}, **options)


WRITERS = {
    "compressed int4": every_linear(*W4),
    "compressed int4, zeros": every_linear(*W4_ZEROS),
    "compressed int4, zeros, activation order": every_linear(*W4_ZEROS, ordered=True),
    "compressed int4 by channel": every_linear("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    "compressed int4 in bytes": every_linear("naive-quantized", W4_ZEROS[1]),
    "compressed int8 packed, zeros": every_linear("pack-quantized", {"group_size": 32, "symmetric": False}),
    "compressed W8A8": every_linear(*W8, activations=True),
    "compressed int8 by tensor, zeros": every_linear("int-quantized", {"strategy": "tensor", "symmetric": False}),
    "compressed fp8": every_linear(*FP8),
    "compressed fp8 by tensor": every_linear(FP8[0], {"type": "float"}, activations=True),
    "compressed fp8 by block": every_linear(
        FP8[0], {"type": "float", "strategy": "block", "block_structure": [32, 32]}
    ),
    "compressed mxfp4": every_linear(*MXFP4),
    "compressed nvfp4": every_linear(*NVFP4, activations=True),
    "compressed nvfp4 beside fp8": CompressedTensors({"Linear": NVFP4, "re:.*(k|up)_proj": FP8}),
    "compressed mxfp8": every_linear(*MXFP8),
    "compressed mixed": CompressedTensors(
        {"Linear": W4, "re:.*(k|up)_proj": W8, "model.layers.0.self_attn.k_proj": FP8, "re:.*down_proj": W4_ZEROS}
    ),
    "awq": Awq(),
    "gptq": Gptq(),
    "gptq zeros, activation order": Gptq(group_size=64, sym=False, desc_act=True),
    "gptq an order for each matrix": Gptq(desc_act=True, shared_order=False),
    "gptq v2, whole rows": Gptq(group_size=-1, sym=False, checkpoint_format="gptq_v2"),
    "gptq int8": Gptq(bits=8, sym=False, desc_act=True),
    "gptq dynamic": Gptq(dynamic={r"-:.*\.0\.self_attn\.k_proj": {}, r"+:.*\.1\..*(v|up)_proj": {"bits": 8}}),
    "fp8 ragged blocks": Fp8((128, 64)),
    "fp8 powers of two": Fp8(scale_fmt="ue8m0"),
    "fp8 by tensor": Fp8(None),
}
