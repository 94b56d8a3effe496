"""Scripts under `grouphead python`. The expected weights come from plain NumPy."""

import json
import os
import random
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.commands import environment, finish, run_grouphead, start_grouphead

LAYERS = """
import random
import numpy as np
import caffe

X = np.arange(21, dtype=np.float32).reshape(7, 3) % 5 - 2
Y = np.arange(7, dtype=np.float32) - 3

class Rows(caffe.Layer):
    '''Draws its next row after each pass, and noise in it, as FCN's and Faster R-CNN's do.'''
    def setup(self, bottom, top):
        random.seed(7)
        self.row = random.randint(0, 6)
    def reshape(self, bottom, top):
        top[0].reshape(1, 3)
        top[1].reshape(1, 1)
    def forward(self, bottom, top):
        top[0].data[...] = X[self.row]
        top[1].data[...] = Y[self.row] + np.random.rand()
        self.row = random.randint(0, 6)

class ByRank(Rows):
    def setup(self, bottom, top):
        self.row = caffe.solver_rank()
    def forward(self, bottom, top):
        top[0].data[...], top[1].data[...] = X[self.row], Y[self.row]
        self.row = (self.row + caffe.solver_count()) % 7

class Pass(caffe.Layer):
    action = staticmethod(lambda layer: 0)
    def setup(self, bottom, top):
        pass
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data + self.action(self)
"""
ROWS = """layer { name: "rows" type: "Python" top: "x" top: "y"
                  python_param { module: "layers" layer: "Rows" } }"""
REST = """
layer { name: "pass" type: "Python" bottom: "y" top: "z"
        python_param { module: "layers" layer: "Pass" } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc"
        inner_product_param { num_output: 1 bias_term: false } }
layer { name: "loss" type: "EuclideanLoss" bottom: "fc" bottom: "z" top: "loss" }
"""
SOLVER = 'net: "net.prototxt" base_lr: 0.05 lr_policy: "fixed" momentum: 0.5 max_iter: 4\n'
START = """
import json, os, sys
import numpy as np
import caffe, layers
import PIL, google.protobuf
PIL.Image, google.protobuf.text_format  # Loaded by Caffe, as Faster R-CNN expects.
caffe.set_mode_gpu()
caffe.set_device(5)
np.random.seed(3)
solver = caffe.SGDSolver("solver.prototxt")
weights = lambda each=solver: each.net.params["fc"][0].data
"""
X = np.arange(21.0).reshape(7, 3) % 5 - 2
Y = np.arange(7.0) - 3


class OneCaffe:
    def __init__(self, iter_size, samples=None, clip=np.inf):
        self.weights, self.history, self.loss = np.zeros(3), np.zeros(3), None
        self._iter_size, self._samples, self._clip = iter_size, samples or self._drawn(), clip

    @staticmethod
    def _drawn():
        rows, noise = random.Random(7), np.random.RandomState(3)
        while True:
            row = rows.randint(0, 6)
            yield X[row], Y[row] + noise.rand()

    def step(self, count, passes=None):
        for _ in range(count):
            gradient = np.zeros(3)
            for _ in range(passes or self._iter_size):
                x, y = next(self._samples)
                gradient += (self.weights @ x - y) * x
                self.loss = (self.weights @ x - y) ** 2 / 2
            gradient *= min(1, self._clip / np.linalg.norm(gradient))
            self.history = 0.5 * self.history + 0.05 * gradient / self._iter_size
            self.weights = self.weights - self.history
        return self.weights


def in_order():
    return ((X[row % 7], Y[row % 7]) for row in range(1000))


def write(script, data=ROWS, solver="", start=START):
    Path("layers.py").write_text(LAYERS)
    Path("net.prototxt").write_text(data + REST)
    Path("solver.prototxt").write_text(SOLVER + solver)
    Path("script.py").write_text(start + textwrap.dedent(script))


def run(*flags, env=None):
    return run_grouphead("python", *(flags or ("--workers", 2)), "script.py", env=env)


def printed(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def left_running():
    here = str(Path.cwd())
    found = psutil.process_iter(["cwd"])
    return [each for each in found if each.info["cwd"] == here and each.pid != os.getpid()]


def saved(path):
    from grouphead.formats.weights import read_weights

    return read_weights(path)["fc"][0].ravel()


WHOLE = """
    solver.step(2)
    print(json.dumps([weights()[0].tolist(), float(solver.net.blobs["loss"].data)]))
    kept = weights().copy()
    weights()[...] *= 10
    solver.net.save("scaled.caffemodel")
    weights()[...] = kept + 1 + caffe.solver_rank()
    other = caffe.SGDSolver("solver.prototxt")
    other.net.copy_from("scaled.caffemodel")
    open(f"seen-{caffe.solver_rank()}", "w").write(str(solver.net.blobs["loss"].data))
    solver.net.save(f"only-{caffe.solver_rank()}.caffemodel")
    other.step(1)
    solver.solve()
    print(json.dumps([weights(other)[0].tolist(), weights()[0].tolist(), solver.param.iter_size]))
"""


def check_whole(done, workers):
    (first, loss), (second, last, iter_size) = printed(done)
    rows, noise = random.Random(7), np.random.RandomState(3)

    def samples():
        row = rows.randint(0, 6)
        while True:
            sample, row = (X[row], Y[row] + noise.rand()), rows.randint(0, 6)
            yield sample

    one = OneCaffe(2 * workers, samples(), clip=6)
    assert first == pytest.approx(one.step(2), abs=1e-5)
    assert loss == pytest.approx(one.loss, rel=1e-4)
    rows.seed(7)
    two = OneCaffe(2 * workers, samples(), clip=6)
    two.weights, one.weights = 10 * one.weights, one.weights + 1
    assert second == pytest.approx(two.step(1), abs=1e-5)
    assert last == pytest.approx(one.step(2), abs=1e-5)
    assert saved("solver_iter_4.caffemodel") == pytest.approx(last)
    assert iter_size == 2 * workers
    assert len({Path(f"seen-{rank}").read_text() for rank in range(workers)}) == 1
    assert [path.name for path in Path().glob("only-*")] == ["only-0.caffemodel"]
    assert [line[:1] for line in done.stderr.splitlines()[1:] if line[:1] != "I"] == []
    assert not left_running()


def test_two_workers_are_one_caffe_with_twice_the_iter_size():
    write(WHOLE, solver="iter_size: 2 clip_gradients: 6")
    check_whole(run(), 2)


@pytest.mark.slow
def test_each_rank_keeps_to_its_own_gpu(two_gpus):
    start = "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n" + START
    write(WHOLE, solver="iter_size: 2 clip_gradients: 6", start=start)
    check_whole(run("--gpus", two_gpus.gpus, env=two_gpus.env), 2)
    if two_gpus.emulated:
        assert sorted(map(sorted, two_gpus.touched().values())) == [[0], [1]]


@pytest.mark.slow
def test_layers_with_bottoms_draw_alike_on_any_number_of_workers():
    script = """
        layers.Pass.action = staticmethod(lambda _: np.random.rand(np.random.randint(1, 9)).sum())
        solver.step(3)
        print(json.dumps([*weights()[0].tolist(), np.random.rand()]))
    """
    write(script)
    three = printed(run("--workers", 3))[0]
    write(script, solver="iter_size: 3")
    assert three == pytest.approx(printed(run("--workers", 1))[0], abs=1e-5)


@pytest.mark.slow
def test_inputs_and_passes_that_the_script_drives():
    inputs = """layer { name: "in" type: "Input" top: "x" top: "y"
                        input_param { shape { dim: 1 dim: 3 } shape { dim: 1 dim: 1 } } }"""
    script = """
        def fill(row):
            solver.net.blobs["x"].data[...] = layers.X[row]
            solver.net.blobs["y"].data[...] = layers.Y[row]
        fill(caffe.solver_rank())
        solver.step(1)
        solver.net.clear_param_diffs()
        for row in range(2, 2 + solver.param.iter_size):
            fill(row)
            solver.net.forward()
            solver.net.backward()
        solver.apply_update()
        print(weights()[0].tolist())
    """
    write(script, inputs)
    done = run()
    assert printed(done)[0] == pytest.approx(OneCaffe(2, in_order()).step(2), abs=1e-5)
    assert done.stderr.count("note:") == 1
    assert "iter_size, which is now 2" in done.stderr


@pytest.mark.slow
def test_each_stage_may_train_in_a_child_process():
    script = """
        import multiprocessing
        def stage():
            import caffe, numpy as np
            np.random.seed(3)
            solver = caffe.SGDSolver("solver.prototxt")
            solver.step(2)
            print(solver.net.params["fc"][0].data[0].tolist())
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                child = multiprocessing.get_context(method).Process(target=stage)
                child.start()
                child.join()
    """
    write(script, start="")
    assert printed(run()) == [pytest.approx(OneCaffe(2).step(2), abs=1e-5)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("solver.add_callback(lambda: weights().fill(1), int)", "differs between workers 0 and 1"),
        ("sys.exit()", "but worker 1 exited with status 0"),
        ("solver.step(3)", "but worker 1 calls step(3)"),
        ("layers.Pass.action = lambda *_: os._exit(0)", "status 0 in the middle of a solver's"),
        ("layers.Pass.action = lambda *_: {}['key']", 'layer "pass": forward raised KeyError'),
    ],
)
def test_a_rank_that_parts_from_the_others_ends_all(fault, message):
    script = f"""
        import subprocess
        subprocess.Popen(["sleep", "600"])
        print("before")
        if caffe.solver_rank() == 1:
            {fault}
        solver.step(1)
        print("after")
    """
    write(script)
    done = run()
    assert (done.returncode, done.stdout) == (1, "before\n")
    assert done.stderr.count("error:") == 1
    assert message in done.stderr
    assert not left_running()


@pytest.mark.slow
def test_ctrl_c_ends_the_step_and_reaches_the_script():
    script = """
        import grouphead
        weights()[...] = np.nan
        try:
            solver.step(1)
        except grouphead.TrainingError:
            weights()[...] = 0
        solver.add_callback(lambda: solver.iter == 1 and print("training", flush=True), int)
        try:
            solver.step(10**9)
        finally:
            solver.net.save("last.caffemodel")
            print(solver.iter)
    """
    write(script)
    with start_grouphead("python", "--workers", 2, "script.py") as process:
        assert process.stdout.readline() == "training\n"
        os.killpg(process.pid, signal.SIGINT)
        done = finish(process)
    assert done.returncode == -signal.SIGINT
    assert done.stderr.endswith("KeyboardInterrupt\n")
    assert not left_running()
    assert np.isfinite(saved("last.caffemodel")).all()
    assert int(done.stdout) >= 2


@pytest.mark.parametrize("flags", [(), pytest.param(("--workers", "2"), marks=pytest.mark.slow)])
def test_a_script_is_run_as_python_runs_it(flags):
    Path("tools").mkdir()
    Path("tools/show.py").write_text(
        "import sys\nprint(__name__, sys.argv, sys.path[0], input())\n"
        "if sys.argv[1] == 'fail':\n    raise KeyError(5)\nsys.exit(7)\n"
    )

    def outcome(*command):
        done = subprocess.run(
            [sys.executable, *command],
            input="line\n",
            capture_output=True,
            text=True,
            env=environment(),
        )
        return (
            done.returncode,
            done.stdout,
            done.stderr.replace("Running on 2 workers on cpu\n", ""),
        )

    for words in (["tools/show.py", "fail", "--gpus"], ["-m", "tools.show", "-u", "--", "x"]):
        assert outcome("-m", "grouphead_service", "python", *flags, *words) == outcome(*words)


@pytest.mark.slow
def test_a_script_connects_its_own_processes_with_nccl(two_gpus):
    script = """
        import multiprocessing, sys
        import caffe

        def train(rank, gpu, uid):
            caffe.set_mode_gpu()
            caffe.set_device(gpu)
            caffe.set_solver_count(2)
            caffe.set_solver_rank(rank)
            caffe.set_multiprocess(True)
            solver = caffe.SGDSolver("solver.prototxt")
            solver.net.params["fc"][0].data[...] = rank
            nccl = caffe.NCCL(solver, uid)
            nccl.bcast()
            solver.add_callback(nccl)
            solver.net.after_backward(nccl)
            solver.step(4)

        if __name__ == "__main__":
            uid = caffe.NCCL.new_uid()
            for rank, gpu in enumerate(sys.argv[1].split(",")):
                multiprocessing.Process(target=train, args=(rank, int(gpu), uid)).start()
    """
    if two_gpus.gpus == "0,0":
        pytest.skip("NCCL takes a card for each of a script's processes")
    write(script, ROWS.replace('"Rows"', '"ByRank"'), "snapshot: 4 display: 4", start="")
    done = run_grouphead("python", "script.py", two_gpus.gpus, env=two_gpus.env)
    assert "Traceback" not in done.stderr
    assert done.stderr.count("Iteration 0, lr") == 1
    expected = OneCaffe(2, in_order()).step(4)
    assert saved("solver_iter_4.caffemodel") == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_running_statistics_take_the_ranks_passes_in_turn():
    norm = """layer { name: "norm" type: "BatchNorm" bottom: "x" top: "normalised"
                      batch_norm_param { moving_average_fraction: 0.5 } }"""
    script = """
        solver.step(1)
        solver.net.forward()
        solver.step(1)
        print([blob.data.tolist() for blob in solver.net.params["norm"]])
    """
    write(script, ROWS + norm, solver="iter_size: 2")
    rows, means = random.Random(7), np.zeros(3)
    for _ in range(9):
        means = means / 2 + X[rows.randint(0, 6)]
    found, _, count = printed(run())[0]
    assert found == pytest.approx(means, abs=1e-5)
    assert count == pytest.approx([2 - 0.5**8])


COUNTING = """
import json, tempfile
import caffe, grouphead, h5py, numpy as np

rank = caffe.solver_rank()
MEMORY = '''type: "MemoryData" top: "y"
    memory_data_param { batch_size: 1 channels: 1 height: 1 width: 1 } }
    layer { name: "unread" type: "Silence" bottom: "y" '''
SHUFFLED = 'type: "Python" python_param { module: "__main__" layer: "Shuffled" }'

class Shuffled(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(1, 1)
        self.left = list(np.random.permutation(8))
    def forward(self, bottom, top):
        self.left = self.left or list(np.random.permutation(8))
        top[0].data[...] = self.left.pop()

class Ramp(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(1)
        self.calls = 0
    def forward(self, bottom, top):
        self.calls += 1
    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = self.calls

def solver_of(data, loss='type: "Reduction"', more=""):
    # Weight k counts how often sample k was trained on. Each worker's file has its own name.
    with tempfile.NamedTemporaryFile("w", dir=".") as file:
        file.write(
            'base_lr: 2 lr_policy: "fixed" %s net_param { layer { name: "data" top: "x" %s } '
            'layer { name: "e" type: "Embed" bottom: "x" top: "e" '
            '        embed_param { input_dim: 8 num_output: 1 bias_term: false } } '
            'layer { name: "loss" bottom: "e" top: "loss" loss_weight: 1 %s } }'
            % (more, data, loss)
        )
        file.flush()
        return caffe.get_solver(file.name)

def give(solver, samples):
    solver.net.set_input_arrays(np.reshape(samples, (-1, 1, 1, 1)), np.zeros(len(samples)))

def show(solver, steps):
    try:
        solver.step(steps)
        print(json.dumps((-solver.net.params["e"][0].data.ravel()).round(3).tolist()))
    except grouphead.InputError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.slow
def test_memory_data_loses_no_sample():
    script = """
        solver = solver_of(MEMORY)
        give(solver, np.arange(8))
        show(solver, 3)
        solver.net.forward()
        give(solver, np.arange(8))
        show(solver, 1)
        solver = solver_of(MEMORY)
        give(solver, np.arange(8)[rank::2])
        show(solver, 3)
        show(solver, 5)
        solver, refilled = solver_of(MEMORY), np.zeros(4)
        give(solver, refilled)
        solver.step(2)
        refilled[:] = np.arange(8)[rank::2]
        show(solver, 4)
        solver = solver_of(MEMORY)
        solver.add_callback(lambda: solver.iter or give(solver, np.arange(8)[rank::2]), int)
        show(solver, 2)
    """
    write(script, start=COUNTING)
    done = run()
    *counts, refusal = printed(done)
    six = [1, 1, 1, 1, 1, 1, 0, 0]
    assert counts == [six, [2, 2, 1, 1, 1, 1, 0, 0], six, [2] * 8, [5] + [1] * 7]
    assert "a callback gave it other arrays on each worker" in refusal
    assert "note:" not in done.stderr


@pytest.mark.slow
def test_what_one_rank_reads_alone_is_made_up_for_or_refused():
    script = """
        with h5py.File(f"{rank}.h5", "w") as file:
            file["x"] = np.arange(8.0).reshape(8, 1)
        open(f"{rank}.txt", "w").write(f"{rank}.h5")
        HDF5 = 'type: "HDF5Data" hdf5_data_param { source: "%d.txt" batch_size: 1 }' % rank
        for data in (HDF5, MEMORY, SHUFFLED):
            solver = solver_of(data)
            data is MEMORY and give(solver, np.arange(8))
            solver.step(1)
            rank or solver.net.forward()
            show(solver, 2)
        solver = solver_of(HDF5)
        solver.add_callback(lambda: rank or solver.net.forward(), int)
        show(solver, 1)
        try:
            solver_of(HDF5, more=f"weight_decay: {rank}")
        except grouphead.InputError as error:
            print(json.dumps(str(error)))
    """
    write(script, start=COUNTING)
    from_file, from_memory, *refusals, settings = printed(run())
    assert from_file == from_memory == [1, 1, 0, 1, 1, 1, 1, 0]
    assert ["worker 0 has made 1 more pass(es)" in each for each in refusals] == [True, True]
    assert "weight_decay is 0.0 on worker 0, but 1.0 on worker 1" in settings


@pytest.mark.slow
def test_ranks_shuffle_alike_whatever_one_has_drawn():
    script = """
        np.random.seed(0)
        for _ in range(2):
            rank or np.random.rand(5)
            solver = solver_of(SHUFFLED)
            for _ in range(3):
                solver.step(5)
                rank or np.random.rand(5)
            show(solver, 5)
            np.random.seed(0)
            solver.step(4)
            rank or np.random.rand(5)
            show(solver, 16)
        np.random.seed(rank)
        solver = solver_of(MEMORY)
        give(solver, [rank])
        solver.step(2)
        assert np.random.rand() == np.random.RandomState(rank).rand()
        solver_of(SHUFFLED, SHUFFLED.replace("Shuffled", "Ramp")).step(3)
    """
    write(script, start=COUNTING)
    done = run()
    assert printed(done) == [[5] * 8, [10] * 8] * 2
    assert "note:" not in done.stderr
    assert done.stderr.count("seems to count its passes in self.calls") == 1
