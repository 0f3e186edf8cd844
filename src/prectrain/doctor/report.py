"""Running each of the doctor's checks in a process of its own, and reporting them."""

import getpass
import json
import multiprocessing
import os
import platform
import re
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import torch

from prectrain.base.device import has_native_kernels
from prectrain.base.errors import PrectrainError, one_of
from prectrain.base.memory import format_bytes
from prectrain.doctor.checks import CHECKS, Result, run_check, unsupported
from prectrain.parallel.launch import launch
from prectrain.parallel.world import local_device
from prectrain.precision import fp8

T = TypeVar("T")

_LONGEST_CHECK = 600  # seconds. A first compilation on a slow machine takes minutes.
_PACKAGES = ("prectrain", "torch", "triton", "llvmlite", "torchao", "numpy")
_ROW = "{:<15}{:<9}{:>10}{:>8}{:>10}{:>8}  {}"


class Crashed(Exception):
    """A process ended or hung without an answer."""


@dataclass
class Report:
    machine: dict[str, str] = field(default_factory=dict)
    checks: dict[str, Result] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.checks.values())


def run_doctor(device: str, folder: Path, only: Sequence[str] | str | None = None) -> Report:
    """Run the checks, or `only` some, print each as it ends, and write doctor.json into `folder`.

    Under a launcher, call this on every rank, with no process group. The other ranks take part only in the check of
    the collectives, and return an empty report.
    """
    wanted = {one_of("check", name, CHECKS) for name in ([only] if isinstance(only, str) else only or CHECKS)}
    job, report = launch(), Report()
    # The collectives come first, so that no rank has to wait for the other checks.
    early = {"collectives": _result("collectives", device)} if job.size > 1 and "collectives" in wanted else {}
    if job.rank:
        return report
    try:
        report.machine = apart(_machine, device)
    except Crashed as crash:
        report.machine = {"device": anonymous(f"could not be described: {crash}"), "versions": _versions()}
    print(*(f"{key:<10}{value}" for key, value in report.machine.items()), sep="\n")
    print("\n" + _ROW.format("check", "", "step", "of AMP", "peak", "of AMP", "").rstrip(), flush=True)
    for name in filter(wanted.__contains__, CHECKS):
        report.checks[name] = early.get(name) or _result(name, device)
        print(_row(name, report.checks[name], report.checks.get("baseline")), flush=True)
    path = Path(folder, "doctor.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(asdict(report) | {"passed": report.passed}, indent=2) + "\n", encoding="utf-8")
    failed = [name for name, result in report.checks.items() if not result.passed]
    verdict = f"Not all is well: {', '.join(failed)}." if failed else "Every check that applies here agrees."
    print(f"\n{verdict} For a bug report: {path}")
    return report


def _result(name: str, device: str) -> Result:
    try:
        result = apart(_check, name, device)
    except Crashed as crash:
        result = Result("FAILED", str(crash))
    return replace(result, detail=anonymous(result.detail))


def _row(name: str, result: Result, baseline: Result | None) -> str:
    def share(value: float | None, base: float | None) -> str:
        return f"{value / base:.2f}" if value and base else ""

    time, peak = result.step_time, result.peak_memory
    return _ROW.format(
        name,
        result.verdict,
        f"{time * 1000:.3g} ms" if time and time < 1 else f"{time:.3g} s" if time else "",
        share(time, baseline.step_time if baseline else None),
        format_bytes(peak) if peak else "",
        share(peak, baseline.peak_memory if baseline else None),
        result.detail,
    )


def anonymous(text: str) -> str:
    """Return an error's text without folders, addresses, the user's name and the host's."""
    text = re.sub(r"(?<![\w.])(?:[A-Za-z]:|~)?[\\/][^\s'\":]*[\\/]", "", text.replace(str(Path.home()) + os.sep, "/~/"))
    text = re.sub(r"\b\d{1,3}(?:\.\d{1,3}){3}\b", "<address>", text)
    names = {socket.gethostname(): "<host>", socket.gethostname().partition(".")[0]: "<host>"}
    names[os.environ.get("MASTER_ADDR", "")] = "<host>"
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", names[name], text)
    return text


# In another process.


def apart(function: Callable[..., T], *arguments: object) -> T:
    """Return `function(*arguments)` from a new process, so that a device that crashes takes only that with it."""
    # Forking a server that has imported torch, and has not touched the device, saves seconds for each check.
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["torch._dynamo", __name__])
    answers, pipe = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, answers:
        log = Path(folder, "output")
        log.touch()
        process = context.Process(target=_answer, args=(pipe, log, function, arguments))  # type: ignore[attr-defined]
        with pipe:
            process.start()
        try:
            if not answers.poll(_LONGEST_CHECK):
                raise Crashed(f"it did not end within {_LONGEST_CHECK} s")
            answer = answers.recv()
            process.join(10)
        except EOFError:
            process.join()
            last_words = " ".join(log.read_text(errors="replace").strip().splitlines()[-2:])[:400]
            ending = f"signal {-code}" if (code := process.exitcode) < 0 else f"status {code}"
            raise Crashed(f"its process ended with {ending}. {last_words}".strip()) from None
        finally:
            process.kill()
    if isinstance(answer, PrectrainError):
        raise answer
    return answer


def _answer(pipe: Connection, log: Path, function: Callable[..., object], arguments: Sequence[object]) -> None:
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        pipe.send(function(*arguments))
    except PrectrainError as error:
        pipe.send(error)


def _check(name: str, device: str) -> Result:
    chosen = local_device(device)
    if name != "collectives":
        os.environ["WORLD_SIZE"] = "1"  # which keeps a Trainer out of the job
    return run_check(name, chosen)


def _machine(name: str) -> dict[str, str]:
    device = local_device(name)
    described, versions = f"{device} ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, ", _versions()
    described += f"{torch.get_num_threads()} threads)"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        described = f"{device} ({card.name}, sm_{card.major}{card.minor}, {format_bytes(card.total_memory)})"
        versions += f", CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    formats = {
        name: "unsupported"
        if unsupported(device, dtype)
        else "native"
        if has_native_kernels(device, dtype)
        else "emulated"
        for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16))
    }
    formats["fp8"] = "native" if fp8.is_native(device) else "emulated" if device.type == "cpu" else "unsupported"
    return {"device": described, "versions": versions, "formats": ", ".join(map(" ".join, formats.items()))}


def _versions() -> str:
    found = [platform.system(), f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return ", ".join(found)
