"""`lazyxla preview`, by lowering alone. `make h100` also compiles."""

import json
import re

import pytest
from harness import run_program, run_python

from lazyxla import _requirements

TRAINING = """
import os, pathlib, shutil, socket, subprocess, sys, tempfile
import numpy as np, safetensors.torch, torch, torch_xla, torch_xla.core.xla_model as xm

os.environ["PJRT_DEVICE"] = "CPU"
os.chdir(sys.argv[1])
model = torch.nn.Sequential(torch.nn.Embedding(50, 64), torch.nn.Dropout(), torch.nn.Linear(64, 50)).to("xla")
optimizer = torch.optim.AdamW(model.parameters())
huge = torch.ones(1 << 40, device="xla")
for step in range(3):
    tokens = torch.randint(50, (2048,)).to("xla")
    loss = torch.nn.functional.cross_entropy(model(tokens), tokens)
    loss.backward(); optimizer.step(); optimizer.zero_grad()
print("loss", loss.item(), torch.digamma(loss).item())

state = {name: x.cpu() for name, x in model.state_dict().items()}
os.remove("old.pt"); shutil.rmtree("checkpoint-1"); os.rename("model.pt", "model.bak")
os.makedirs("checkpoint-2/inner")
torch.save(model.state_dict(), "model.pt")
xm.save(state, "old.pt")
safetensors.torch.save_file(state, "checkpoint-2/inner/model.safetensors")
np.save("array.npy", state["2.bias"].numpy())
with open("log.txt", "a") as log:
    log.write("new")
with tempfile.NamedTemporaryFile(dir=".", delete=False) as draft:
    torch.save(state, draft)
os.replace(draft.name, "linked.pt")
sizes = [len(torch.load(name)) for name in ("model.pt", "old.pt", "linked.pt")]
print("read back", pathlib.Path("log.txt").read_text(), sizes,
      len(safetensors.torch.load_file("checkpoint-2/inner/model.safetensors")))
if sys.argv[2] == "confined":
    print("child", subprocess.run(["sh", "-c", "echo 0 > model.pt"], capture_output=True).returncode != 0)
with socket.create_server(("127.0.0.1", 0)) as server:
    try:
        socket.create_connection(server.getsockname())
    except PermissionError as error:
        print(error)
"""


def command(*arguments, **variables):
    argv = list(map(str, ["lazyxla", *arguments]))
    program = f"tempfile.tempdir = None; from lazyxla._cli.main import main; sys.argv = {argv}; main()"
    return run_program(program, imports="sys, tempfile, torch", **variables)


def preview(folder, source, *options, arguments=(), **variables):
    (script := folder / "script.py").write_text(source)
    done = command("preview", *options, "--json", folder / "out.json", script, *arguments, **variables)
    return done, json.loads((folder / "out.json").read_text() or "null") if (folder / "out.json").exists() else None


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, work = tmp_path_factory.mktemp("preview"), tmp_path_factory.mktemp("work")
    (work / "checkpoint-1").mkdir()
    for name in "model.pt", "old.pt", "log.txt", "checkpoint-1/weights":
        (work / name).write_text("kept ")
    (work / "linked.pt").symlink_to("old.pt")
    probe = "from lazyxla._preview import confinement; print(confinement.allow_writes_only_in([]))"
    is_confined, before = run_program(probe).stdout == "True\n", contents(work)
    done, programs = preview(folder, TRAINING, "--target", "tpu", arguments=[work, "confined" * is_confined])
    assert done.returncode == 0, done.stderr
    return done.stdout, programs, before == contents(work), is_confined


def test_reads_are_zeros_and_the_report_says_so(trained):
    output, programs, *_ = trained
    assert "loss 0.0 0.0" in output and "Reads returned zeros" in output
    assert sum(program["launches"] for program in programs) == 3 and "script.py:13" in programs[0]["place"]
    assert programs[-1]["fallbacks"] == {"aten::digamma": 1} and "1 aten::digamma" in output


def test_nothing_is_saved_and_the_script_still_reads_what_it_wrote(trained):
    output, _, is_unchanged, is_confined = trained
    assert is_unchanged and "read back kept new [3, 3, 3] 3" in output and "Nothing was saved" in output
    assert ("child True" if is_confined else "no Landlock") in output and "opens no connection" in output


def test_a_training_step_has_no_64_bit_work_on_a_tpu(trained):
    _, programs, *_ = trained
    assert [program["wide_ops"] for program in programs] == [{}] * len(programs)
    assert "u32[2048,64]" in programs[0]["hlo"] and programs[0]["temp_bytes"] is None


FORMS = """
import lazyxla, torch
from h100.cases import CASES
for name in "attention", "attention, key mask", "attention, dropout", "convolution", "all-reduces":
    results = CASES[name]()
    lazyxla.sync()
(torch.ones(4096, dtype=torch.float64).to("xla") * 2).cpu()
"""


@pytest.mark.parametrize("target", ["h100", "tpu"])
def test_the_forms_of_the_table(tmp_path, target):
    done, programs = preview(tmp_path, FORMS, "--target", target, "--lower-only", "--ranks", 2)
    assert done.returncode == 0, done.stderr
    causal, masked, dropout, convolution, reduces, wide = programs
    if target == "h100":
        assert list(causal["custom_calls"]) == ["__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"]
        assert list(masked["custom_calls"]) == ["__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"]
        assert "conditional" not in reduces["hlo"]
    else:
        assert causal["custom_calls"] == masked["custom_calls"] == {"tpu_custom_call": 3} and not dropout["wide_ops"]
    assert not any("[8,16,2048,2048]" in program["hlo"] for program in programs)
    assert (
        re.findall(r"(\w+)\S* convolution\(", re.sub(r"\[.*?\]", " ", convolution["hlo"]).replace(" {", "{"))
        == ["bf16"] * 3
    )
    assert re.findall(r"(\w+)\[\d{7}\]\S* all-reduce\(", reduces["hlo"]) == ["bf16"] * 4
    assert wide["wide_ops"] == {"multiply f64": 1}


ENDLESS = """
import itertools, sys, torch, lazyxla
for step in itertools.count():
    try:
        y = torch.ones(3, device="xla").sin() if step != 2 else torch.ones(3, device="xla").cos()
        lazyxla.sync()
    except BaseException:
        pass
"""


@pytest.mark.parametrize(("limit", "note"), [(2, "stopped after program 2"), (3, "had no new program")])
def test_an_endless_script_is_stopped(tmp_path, limit, note):
    done, programs = preview(tmp_path, ENDLESS, "--target", "tpu", arguments=["--programs", limit])
    assert done.returncode == 0 and len(programs) == 2 and note in done.stdout, done.stderr


def test_a_script_that_fails_keeps_its_status_and_gets_its_report(tmp_path):
    source = "import torch, lazyxla\ntorch.ones(2, device='xla').tolist()\nlazyxla.spmd.enable()"
    done, programs = preview(tmp_path, source, "--target", "tpu")
    assert done.returncode == 1 and "with --devices" in done.stderr and len(programs) == 1


def test_spmd(tmp_path):
    source = """
import torch, torch_xla.runtime as xr, torch_xla.distributed.spmd as xs
xr.use_spmd()
x = torch.ones(6, 4).to("xla") * 2
xs.mark_sharding(x, xs.get_1d_mesh(), (0, None))
print(xr.global_runtime_device_count(), x.cpu().shape, (x @ x.T).sum().item())
"""
    done, programs = preview(tmp_path, source, "--target", "tpu", "--devices", 4)
    assert done.stdout.startswith("4 torch.Size([6, 4]) 0.0") and len(programs) == 2, done.stderr


@pytest.mark.skipif(not _requirements.plugin_problem("cuda"), reason="the cuda extra is installed")
def test_the_missing_extra_is_named(tmp_path):
    done, programs = preview(tmp_path, "print('ran')", "--target", "h100")
    assert (done.returncode, done.stdout, programs) == (2, "", None) and "needs lazyxla's cuda extra" in done.stderr


SHUFFLING = """
import os, pathlib, random, shutil, sys
os.chdir(sys.argv[1])
rng, names = random.Random(0), ["a", "b", "d", "d/a", "d/e", "d/e/a", "f", "f/a", "f/e"]
def append(path):
    with open(path, "a") as file:
        file.write(str(rng.random()))
def move(path):
    other = rng.choice(names)
    if not other.startswith(path) and (os.path.isfile(path) and not os.path.isdir(other) or not os.path.exists(other)):
        os.rename(path, other)
def state(path):
    return sorted(os.listdir(path)) if os.path.isdir(path) else os.path.exists(path) and pathlib.Path(path).read_text()
def remove(path):
    (shutil.rmtree if os.path.isdir(path) else os.remove)(path)
actions = [append, append, move, move, os.mkdir, os.mkdir, os.rmdir, remove, lambda x: pathlib.Path(x).write_text(x)]
for _ in range(1500):
    action, path = rng.choice(actions), rng.choice(names)
    try:
        action(path)
    except OSError:
        print("refused")
    print(action.__name__, path, list(map(state, names)))
"""


def test_a_script_finds_the_files_that_it_would_find_for_real(tmp_path):
    for side in "real", "previewed":
        (tmp_path / side / "d" / "e").mkdir(parents=True)
        for name in "a", "d/a", "d/e/a":
            (tmp_path / side / name).write_text(name)
    before = contents(tmp_path / "previewed")
    done, _ = preview(tmp_path, SHUFFLING, "--target", "tpu", arguments=[tmp_path / "previewed"])
    want = run_python(tmp_path / "script.py", tmp_path / "real").stdout.splitlines()
    assert done.stdout.splitlines()[: len(want)] == want and len(want) > 1500, done.stderr
    assert contents(tmp_path / "previewed") == before


def test_small_integers_are_real_so_that_libraries_get_to_their_end(tmp_path):
    source = """
import torch, torch.distributed as dist, torch_xla
dist.init_process_group("xla", init_method="xla://")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to("xla"))
dist.all_gather_object(objects := [None] * 2, "word")
count = torch.tensor([3, 5]).to("xla")
dist.all_reduce(count)
print(objects, (count.max() + model(torch.ones(2).to("xla")).argmax()).item(), count.float().sum().item())
"""
    done, _ = preview(tmp_path, source, "--target", "tpu", "--ranks", 2)
    assert done.stdout.startswith("['word', 'word'] 10 0.0"), done.stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.stdout.close(); os._exit(0)", 0),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", 143),
        ("os.fork() or sys.exit(); os.wait()", 0),
    ],
)
def test_any_ending_gets_one_report_and_leaves_no_scratch_folder(tmp_path, ending, status):
    source = f"import os, signal, sys, time, torch\ntorch.ones(2, device='xla').cpu()\n{ending}"
    (scratch := tmp_path / "scratch").mkdir()
    done, programs = preview(tmp_path, source, "--target", "tpu", TMPDIR=scratch)
    assert (done.returncode, done.stdout.count("Preview for"), len(programs)) == (status, 1, 1), done.stderr
    assert not list(scratch.glob("lazyxla*"))


def test_a_file_of_the_scripts_own_json_option_is_not_overwritten(tmp_path):
    (data := tmp_path / "data.json").write_text("[1]")
    (script := tmp_path / "script.py").touch()
    done = command("preview", "--target", "tpu", script, "--json", data)
    assert done.returncode == 2 and "may be the script's own" in done.stderr and data.read_text() == "[1]"
