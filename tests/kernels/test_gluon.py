"""The interpreter cannot run Gluon, and its API changes between versions. So these kernels are at least compiled."""

import os
import subprocess
import sys

PROGRAM = """
import torch, triton
from unittest.mock import Mock
from triton.backends.compiler import GPUTarget
from ekiden.kernels.activation import SWIGLU
from ekiden.kernels.attention import mla_hopper, paged_hopper, split_hopper
from ekiden.kernels.attention.kv_cache import KVPages, LatentPages, TokenPlaces
from ekiden.kernels.attention.softmax import Shape
from ekiden.kernels.gemm import few_rows, tiles, unpack
from ekiden.kernels.gemm.quantized import Encoding, Quantized
from ekiden.kernels.ssm import delta_chunks, delta_hopper
from ekiden.kernels.vision import attention_hopper

hopper = Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32))
triton.runtime.driver.set_active(hopper)
run = triton.JITFunction.run

def compile_only(*arguments, **options):
    kernel = run(*arguments, **options | {"warmup": True})
    print("mma" in kernel.asm["ptx"] and kernel.metadata.shared <= 227 * 2**10)

triton.JITFunction.run = compile_only
ints, x = torch.zeros(1, 4, dtype=torch.int32), torch.zeros(1, 64, 512, dtype=torch.bfloat16)
places, pages = TokenPlaces(ints, ints, ints, 64), KVPages(*torch.zeros(2, 1, 1, 64, 128, dtype=torch.float8_e4m3fn))
shape = Shape(4, 0, 64, 4, 4, 128, 128, 1.0, 0, 100, 128)
paged_hopper.attend_tiles(x, pages, places, ints, x.float(), x, shape)
split_hopper.attend_parts(x, pages, ints, Mock(parts=ints, first_parts=ints, partials=x.float()), shape, 1)
wide = KVPages(*torch.zeros(2, 1, 1, 64, 256, dtype=torch.bfloat16)), shape._replace(head_dim=256, padded_dim=256)
split_hopper.attend_parts(x, wide[0], ints, Mock(parts=ints, first_parts=ints, partials=x.float()), wide[1], 1)
delta = delta_chunks.DeltaShape(2**20, 2**19, 1, 32, 64, 2048, 128, 128, 128, 128, "tf32")
delta_hopper.advance((*5 * [x], x.float()), x.float(), ints, ints, x, delta)
pages = LatentPages(x, x[..., :64])
mla_hopper.attend_tiles(x, x, pages, places, ints, x, Shape(4, 0, 64, 16, 16, 512, 512, 1.0))
torch.cuda.get_device_properties = lambda _: Mock(multi_processor_count=132)
attention_hopper.attend_tiles(x[0, :, :432].contiguous(), ints, x[0, :, :144], 2, 1.0)
few_rows.choose_few_rows_tile = lambda *_: tiles.FEW_ROWS_TILES[0][1]
for kind, group, scales in ("nvfp4", 16, torch.uint8), ("mxfp4", 32, torch.uint8), ("int4", 128, torch.float32):
    weight = Quantized(Encoding(kind, group), ints.repeat(64, 64), torch.zeros(64, 2048 // group, dtype=scales))
    activation, bias = SWIGLU if kind == "nvfp4" else None, x if kind == "int4" else None
    few_rows.gemm(x.view(16, -1), unpack.Operands.of(weight), activation, bias)
"""


def test_they_compile_for_hopper_and_fit_its_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True).split() == ["True"] * 9
