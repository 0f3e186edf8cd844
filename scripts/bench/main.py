"""prectrain beside a hand-written loop, Lightning, Accelerate and Ignite. Prints the tables of docs/benchmarks.md."""

import argparse
import platform
import subprocess
import sys
import tempfile
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from audit import audit
from contestants import ADAM, HALF, accelerate, by_hand, ignite, lightning, prectrain
from gpu import PARTS, run_part
from ranks import ranks
from timing import breakdown, now, race, step_time
from torch import nn
from update_rate import update_rate

from prectrain import Trainer, data
from prectrain.base.device import has_native_kernels
from prectrain.models import GPT, LeNet5, next_token_loss

HALF_POLICIES = ("bf16-amp", "bf16-pure", "fp16-amp", "fp16-pure")
FUSED = partial(ADAM, fused=True)


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def labelled(*shape):
    return F.cross_entropy, (torch.randn(shape), torch.randint(10, shape[:1]))


def tokens(*shape, vocabulary=256):
    return next_token_loss, (torch.randint(vocabulary, shape), torch.randint(vocabulary, shape))


def entry(way, make, task, precision, device, steps, warm_up=3, **options):
    torch.manual_seed(0)
    loss, batch = task
    batch = tuple(tensor.pin_memory() for tensor in batch) if device == "cuda" else batch
    run = way(make(), loss, precision, device, **options)
    if warm_up:
        # GradScaler skips its first steps while the loss scale comes down, and a skipped step is cheaper.
        step_time(run, [batch] * (warm_up + 7 * (precision.startswith("fp16") and way is not lightning)))
    return partial(step_time, run, [batch] * steps)


def overhead(device, _):
    ways = {
        "by hand": by_hand,
        "prectrain": prectrain,
        "Ignite": ignite,
        "Accelerate": accelerate,
        "Lightning": lightning,
    }
    make, setup = partial(mlp, 64, 128, 128, 10), (labelled(32, 64), "fp32", device, 200)
    entries = {name: entry(way, make, *setup) for name, way in ways.items()}
    race("Loop overhead: fp32, a tiny MLP", entries, 61)


def small_models():
    resnet = partial(torchvision.models.resnet18, num_classes=10)
    return {
        "LeNet-5, batch 64": (LeNet5, labelled(64, 1, 32, 32), 20),
        "ResNet-18, 32x32, batch 16": (resnet, labelled(16, 3, 32, 32), 3),
        "Transformer, 2 layers of 128, 16 x 64 tokens": (GPT, tokens(16, 64), 10),
    }


def half(device, _):
    for title, (make, task, steps) in small_models().items():
        ours = {name: entry(prectrain, make, task, name, device, steps) for name in HALF_POLICIES}
        race(title, {"by hand, fp32": entry(by_hand, make, task, "fp32", device, steps), **ours}, 21)
        # On a CPU, Lightning runs bf16 when asked for 16-mixed, and Accelerate runs fp32.
        peers = [name for name in HALF_POLICIES if name != "fp16-amp" or device != "cpu"]
        for name in peers:
            # Without native kernels a peer's step takes seconds, beside which a warm-up is nothing.
            native = has_native_kernels(torch.device(device), HALF[name[:4]])
            few, rounds = ((steps, 3), 21) if native else ((1, 0), 5)
            entries = {"prectrain": ours[name], "Lightning": entry(lightning, make, task, name, device, *few)}
            if name.endswith("amp"):
                entries["Accelerate"] = entry(accelerate, make, task, name, device, *few)
            race(f"{title}, {name}", entries, rounds)


def profile(device, _):
    for title, (make, task, steps) in small_models().items():
        entries = {"by hand, fp32": entry(by_hand, make, task, "fp32", device, steps)}
        entries |= {name: entry(prectrain, make, task, name, device, steps) for name in HALF_POLICIES[:2]}
        breakdown(f"Profile: {title}", entries, 9)


def updates(device, _):
    setup = partial(mlp, 1024, 1024, 1024, 10), labelled(64, 1024)
    entries = {"by hand, fp32": entry(by_hand, *setup, "fp32", device, 15)}
    entries["prectrain, bf16-pure (kahan)"] = entry(prectrain, *setup, "bf16-pure", device, 15)
    race("Compensated updates: an MLP of 2M parameters, batch 64", entries, 21)
    if has_native_kernels(torch.device(device), torch.bfloat16):
        cast = entry(by_hand, *setup, "bf16-pure", device, 15, optimizer=FUSED)
        ours = {"prectrain, bf16-pure (kahan)": entries["prectrain, bf16-pure (kahan)"]}
        race("The same against model.bfloat16() and fused Adam", {"by hand, bf16": cast, **ours}, 21)


def short_run(device, _):
    """Whole runs on a new model and a new Trainer, so set-up and every check count."""
    loss, batch = labelled(64, 1, 32, 32)

    def whole(way, precision):
        torch.manual_seed(0)
        model, start = LeNet5(), now()
        way(model, loss, precision, device)([batch] * 30)
        return (now() - start) / 30

    entries = {"by hand, fp32": partial(whole, by_hand, "fp32")}
    entries |= {name: partial(whole, prectrain, name) for name in HALF_POLICIES}
    race("A run of 30 steps of LeNet-5 at batch 64, start-up and checks included", entries, 11)


def epoch(device, root):
    """One epoch each, in seven interleaved slices. Reading and preparing the data is spread over them."""
    slices, steps = 7, 134
    folder = Path(root or tempfile.mkdtemp())
    start = now()
    ours = data.fashion_mnist(root=folder, batch_size=64)["train"]
    preparation = now() - start if root else 0  # a download is no part of an epoch
    from prectrain.data.small_images import read_split

    class Tutorial(torchvision.datasets.FashionMNIST):
        def _check_exists(self):
            return True

        def _load_data(self):
            return read_split("FashionMNIST", folder, "train", None)

    transforms = torchvision.transforms
    images = Tutorial(folder, transform=transforms.Compose([transforms.Resize(32), transforms.ToTensor()]))

    def sliced(way, precision, loader, extra=0.0):
        run, batches = way(LeNet5(), F.cross_entropy, precision, device), iter(loader)

        def seconds():
            start = now()
            run(islice(batches, steps))
            return (now() - start + extra / slices) / steps

        return seconds

    tutorial = partial(torch.utils.data.DataLoader, images, 64, shuffle=True)
    entries = {
        "prectrain, bf16-pure": sliced(prectrain, "bf16-pure", ours, preparation),
        "tutorial loop, fp32": sliced(by_hand, "fp32", tutorial()),
        "tutorial loop, bf16": sliced(by_hand, "bf16-pure", tutorial()),
    }
    race("One epoch of LeNet-5 on Fashion-MNIST, input pipeline included", entries, slices)


def measure_memory(*arguments):
    command = [sys.executable, Path(__file__).with_name("memory.py"), *map(str, arguments)]
    return map(float, subprocess.run(command, check=True, capture_output=True, text=True).stdout.split())


def memory(device, _):
    print("\nMemory: 100M parameters, Adam, batch 8\n\n| | bytes a parameter | peak MB | ratio |\n|---|---|---|---|")
    reference = None
    for name, update in [("fp32", "auto"), *(("bf16-pure", mode) for mode in ("kahan", "stochastic", "master"))]:
        peak, each = measure_memory(name, update, device, 2000, 5)  # steps 1 and 4 are audited
        reference = reference or peak
        print(f"| {name}, {update} | {each:.2f} | {peak / 1e6:.0f} | {peak / reference:.2f} |", flush=True)


def scaling(device, _):
    def whole_run(layers=5, steps=30, examples=None):
        def seconds():
            model, start = mlp(*[64] * layers, 10), now()
            batches = [labelled(32, 64)[1]] * (examples // 32 if examples else 10)
            trainer = Trainer(model, F.cross_entropy, ADAM, "bf16-pure", device)
            trainer.fit(batches, **({"epochs": 1} if examples else {"max_steps": steps}))
            return now() - start

        return seconds

    entries = {"5 layers, 30 steps": whole_run(), "10x the steps": whole_run(steps=300)}
    entries |= {"10x the layers": whole_run(layers=50), "10x the data": whole_run(examples=32 * 300)}
    entries["5 layers, 30 steps"]()
    race("Growth: a whole run in bf16-pure, set-up included (the times are for the run)", entries, 11)
    short, long = (next(measure_memory("bf16-pure", "auto", device, 64, steps)) / 1e6 for steps in (100, 1000))
    print(f"\nPeak memory above the interpreter's: {short:.1f} MB after 100 steps, {long:.1f} MB after 1,000.")


def gpu(device, parts, smoke):
    if device != "cuda" and not smoke:
        print("\nThe GPU rows need CUDA, and were not run. --smoke runs tiny versions of them here.")
    elif len(parts) == 1 or smoke:
        for name in parts:
            run_part(name, device, smoke)
    else:
        commands = ([sys.executable, __file__, *sys.argv[1:], "--part", name] for name in parts)
        # One part that runs out of memory should not cost the others.
        sys.exit(max(abs(subprocess.run(command).returncode) for command in commands))


def main():
    every = (overhead, half, profile, updates, update_rate, short_run, epoch, memory, audit, scaling, ranks, gpu)
    rows = {row.__name__: row for row in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--root", help="a folder with Fashion-MNIST; by default it is downloaded")
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS, help="of the gpu row")
    parser.add_argument("--smoke", action="store_true", help="run the gpu row on tiny models, to test its code")
    arguments = parser.parse_args()
    if len(arguments.only) > 1:
        # A process for each row: what earlier rows leave in the allocator changes how often memory is paged in.
        for name in arguments.only:
            subprocess.run([sys.executable, __file__, *sys.argv[1:], "--only", name], check=True)
        return
    torch.set_num_threads(arguments.threads)
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else cpu
    print(f"\n{hardware}, {arguments.threads} threads, torch {torch.__version__}")
    given = (arguments.part, arguments.smoke) if arguments.only == ["gpu"] else (arguments.root,)
    rows[arguments.only[0]](arguments.device, *given)


if __name__ == "__main__":
    main()
