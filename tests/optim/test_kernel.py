import pytest
import torch
from toys import ROOT, run_python

from prectrain.optim.fused import Variant

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_fused_update_through_the_trainer(gpu):
    """In a process of its own, since Triton reads on import whether to interpret."""
    result = run_python(ROOT / "tests/optim/kernel_checks.py")
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "variant",
    [
        Variant("adam", "kahan", torch.bfloat16, torch.bfloat16, torch.bfloat16),
        Variant("amsgrad", "master", torch.float16, torch.float32, torch.float32),
        Variant("nesterov", "stochastic", torch.float16, torch.float16, torch.bfloat16),
        Variant("sgd", "nearest", torch.float32, torch.float32, torch.float32),
    ],
    ids=lambda variant: variant.rule,
)
def test_the_kernel_compiles_to_wide_loads(variant, capability, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from prectrain.optim import kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    names = kernel.update.arg_names
    kinds = ["*i64", "*i64", "*i32", "*fp32", "*fp64", "*fp32", "*u1", "*i32", "i32"]
    constants = dict(zip(names[len(kinds) :], (*variant.constants(), kernel.BLOCK), strict=True))
    source = ASTSource(kernel.update, dict(zip(names, kinds + ["constexpr"] * 6, strict=True)), constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": kernel.WARPS})
    assert compiled.asm["cubin"]
    assert "ld.global.v4" in compiled.asm["ptx"] and "st.global.v4" in compiled.asm["ptx"]
