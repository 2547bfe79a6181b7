"""`run_code` in real Jupyter kernels."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbank import AsyncSandbox, Grant, Sandbox, errors
from support.cli import Cli
from support.paths import KERNELS
from support.waiting import PATIENCE

PNG = b"\x89PNG"
FOREVER = "import time; print('begun', flush=True); time.sleep(600)"
BUILD = "sandbank image build --builtin code-interpreter-v1"


def in_background(box, code=FOREVER, **options):
    """Gives the future of a run, once that has printed something."""
    begun, pool = threading.Event(), ThreadPoolExecutor(1)
    future = pool.submit(box.run_code, code, on_stdout=lambda _: begun.set(), **options)
    pool.shutdown(wait=False)
    assert begun.wait(PATIENCE)
    return future


def test_state_output_and_counts(shared):
    first = shared.run_code("import sys; x = 20; print('out'); print('err', file=sys.stderr)")
    assert (first.stdout, first.stderr, first.text, first.error) == ("out\n", "err\n", None, None)
    second = shared.run_code("x + 22")
    assert (second.text, second.count) == ("42", first.count + 1)
    assert shared.run_code("import os; os.getcwd(), os.getuid()").text == "('/workspace', 1000)"
    assert shared.run_code("!echo shell").stdout.strip() == "shell"
    assert shared.run_code("").results == []
    assert shared.run_code("print('é\\u2028😀\\udc80')").stdout.startswith("é\u2028😀")
    assert shared.commands() == []


def test_exceptions_are_results(shared):
    failed = shared.run_code("def f():\n    return 1 / 0\nprint('before')\nf()")
    assert (failed.stdout, str(failed.error)) == ("before\n", "ZeroDivisionError: division by zero")
    assert "return 1 / 0" in failed.error.traceback and "\x1b" not in failed.error.traceback
    assert shared.run_code("if").error.name == "SyntaxError"
    assert shared.run_code("exit(); print('on')").error.name == "SystemExit"
    assert shared.run_code("input()").error.name == "StdinNotImplementedError"


def test_output_streams_while_the_code_runs(shared):
    code = "import os, time\nprint('waiting', flush=True)\n"
    code += "while not os.path.exists('go'): time.sleep(.01)"
    done = shared.run_code(code, on_stdout=lambda _: shared.files.write("go", ""), timeout=PATIENCE)
    assert done.stdout == "waiting\n"


@pytest.mark.long
def test_a_slow_caller_is_no_timeout(shared):
    late = time.monotonic() + 3

    def dawdle(_):
        time.sleep(max(0, late - time.monotonic()))

    done = shared.run_code("print('x' * 12_000_000)", timeout=2.5, on_stdout=dawdle)
    assert (len(done.stdout), done.error) == (12_000_001, None)


def test_large_output_is_whole_or_counted(shared):
    assert shared.run_code("print('x' * 20_000_000)").stdout == "x" * 20_000_000 + "\n"
    many = shared.run_code("for n in range(1500): print(n, flush=True)")
    assert many.stdout.split() == [str(n) for n in range(1500)]
    cut = shared.run_code("print('x' * 99)", max_output=10)
    assert (cut.stdout, cut.dropped) == ("x" * 10, 90)
    over = shared.run_code("display({'text/plain': 'a', 'text/html': 'x' * (33 << 20)}, raw=True)")
    assert (over.results[0].text, over.results[0].html) == ("a", None)
    assert "html is left out" in over.stderr


def test_a_run_of_javascript_has_all_its_output_and_no_other(shared):
    for run in range(10):
        code = f"for (let line = 0; line < 300; line++) console.log({run}); {run} + 1"
        done = shared.run_code(code, "js")
        assert (done.stdout, done.text, done.error) == (f"{run}\n" * 300, str(run + 1), None)


def test_tables_json_and_pictures(shared):
    frame = "pd.DataFrame({'b': [1.5, None], 'a': pd.to_datetime(['2020-01-02', None])})"
    [table] = shared.run_code(f"import pandas as pd; {frame}").results
    assert list(table.data.items()) == [("b", [1.5, None]), ("a", ["2020-01-02T00:00:00", None])]
    assert "<table" in table.html and table.is_main_result
    [value] = shared.run_code("import numpy; {'z': numpy.arange(2), 1: 10**30}").results
    assert list(value.json.items()) == [("z", [0, 1]), ("1", 10**30)]
    assert shared.run_code("[object()]").results[0].json is None
    seen = []
    code = "from PIL import Image; it = Image.new('RGB', (4, 4)); it.save('a.png'); it.show(); 7"
    shown = shared.run_code(code, on_result=seen.append)
    assert shown.results == seen and len(seen) == 2
    assert seen[0].png.startswith(PNG) and not seen[0].is_main_result and shown.text == "7"
    [other] = shared.run_code("display({'text/x-own': 'mine'}, raw=True)").results
    assert other.extra == {"text/x-own": "mine"}


def chart_of(box, code):
    done = box.run_code(f"import matplotlib.pyplot as plt, numpy as np\n{code}\nplt.show()")
    assert done.error is None, done.error.traceback
    [result] = done.results
    assert result.png.startswith(PNG)
    return result.chart


def test_line_and_scatter_charts(shared):
    code = "plt.plot([1, 2, 3], [1, 10, 100], label='up'); plt.axhline(5); plt.yscale('log')"
    chart = chart_of(shared, f"{code}; plt.title('T'); plt.xlabel('Time (s)')")
    assert chart["elements"] == [{"label": "up", "points": [[1, 1], [2, 10], [3, 100]]}]
    fields = [chart[name] for name in ["type", "title", "x_unit", "y_label", "x_scale", "y_scale"]]
    assert fields == ["line", "T", "s", None, "linear", "log"]
    days = "np.arange('2023-09-01', '2023-09-04', dtype='datetime64[D]')"
    chart = chart_of(shared, f"plt.plot({days}, ['a', 'b', 'c'])")
    assert (chart["x_scale"], chart["y_scale"]) == ("datetime", "categorical")
    assert chart["elements"][0]["label"] == "Line 0"
    assert chart["elements"][0]["points"][0] == ["2023-09-01T00:00:00", "a"]
    code = "_, (a, b) = plt.subplots(2); a.scatter([1], [2]); b.imshow([[1]]); plt.suptitle('S')"
    chart = chart_of(shared, code)
    assert (chart["type"], chart["title"]) == ("superchart", "S")
    assert [one["type"] for one in chart["elements"]] == ["scatter", "unknown"]
    assert chart["elements"][0]["elements"][0]["points"] == [[1, 2]]


def test_bar_pie_and_box_charts(shared):
    for draw in ["bar", "barh"]:
        assert chart_of(shared, f"plt.{draw}(['a', 'b'], [3, 3], label='G')")["elements"] == [
            {"label": label, "group": "G", "value": 3} for label in "ab"
        ]
    assert chart_of(shared, "plt.pie([9, 1], labels=['a', 'b'], shadow=True)")["elements"] == [
        {"label": "a", "angle": 324, "radius": 1},
        {"label": "b", "angle": 36, "radius": 1},
    ]
    for options in ["patch_artist=True", "showmeans=True, orientation='horizontal'"]:
        chart = chart_of(
            shared, f"plt.boxplot([[1, 2, 3, 4, 99], [5]], tick_labels=['a', 'b'], {options})"
        )
        first, second = chart["elements"]
        assert (chart["type"], second["label"], second["median"]) == ("box_and_whisker", "b", 5)
        quartiles = {"first_quartile": 2, "median": 3, "third_quartile": 4}
        assert first == {"label": "a", "min": 1, **quartiles, "max": 4, "outliers": [99]}
    twice = "for filled in False, True: plt.boxplot([[1, 2], [1, 2]], patch_artist=filled)"
    assert [one["label"] for one in chart_of(shared, twice)["elements"]] == ["1", "2"]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; print(os.environ['PLACE'], os.environ.get('ONCE', '-'))"),
        ("js", "console.log(process.env.PLACE, process.env.ONCE ?? '-')"),
        pytest.param(
            "java",
            'System.out.println(System.getProperty("PLACE") + " "'
            ' + System.getProperty("ONCE", "-"));',
            marks=pytest.mark.long,
        ),
        ("bash", 'echo "$PLACE ${ONCE--}"'),
    ],
)
def test_variables_of_the_sandbox_and_of_one_run(shared, language, code):
    awkward = "'\" \\ $(id) é😀"
    once = shared.run_code(code, language, env={"PLACE": "run", "ONCE": awkward})
    assert (once.stdout, once.results) == (f"run {awkward}\n", [])
    assert shared.run_code(code, language).stdout == "sandbox -\n"


def test_other_languages(shared):
    shared.run_code("const n: number = await Promise.resolve(41)", "ts")
    assert shared.run_code("n + 1", "typescript").text == "42"
    assert shared.run_code("require('fs').existsSync('/')", "javascript").text == "true"
    assert str(shared.run_code("throw new RangeError('no')", "js").error) == "RangeError: no"
    assert shared.run_code("(exit 3)", "bash").error.value == "3"
    with pytest.raises(errors.Timeout):
        shared.run_code("kept=1; sleep 600", "bash", 1)
    assert shared.run_code("echo $kept", "bash").stdout == "1\n"


def test_every_way_to_interrupt_keeps_the_variables(shared):
    shared.run_code("kept = 1")
    with pytest.raises(errors.Timeout) as caught:
        shared.run_code(FOREVER, timeout=1)
    assert caught.value.execution.error.name == "KeyboardInterrupt"
    with pytest.raises(errors.Timeout):
        shared.run_code(FOREVER, timeout=0.001)

    running = in_background(shared)
    with pytest.raises(errors.Timeout, match="did not run"):
        shared.run_code("kept = 2", timeout=0.05)
    shared.contexts.interrupt()
    assert running.result(PATIENCE).error.name == "KeyboardInterrupt"
    shared.contexts.interrupt()

    with pytest.raises(ZeroDivisionError):
        shared.run_code(FOREVER, on_stdout=lambda _: 1 / 0)
    assert not shared.log(limit=1)[0].running
    assert shared.run_code("kept").text == "1"


async def test_async_calls_take_turns_and_a_cancel_interrupts(server, shared):
    box, begun = await AsyncSandbox.connect(shared.id, **server.access), asyncio.Event()
    await box.run_code("total = 0")
    runs = await asyncio.gather(*(box.run_code(f"total += 1; print({n})") for n in range(10)))
    assert [run.stdout for run in runs] == [f"{n}\n" for n in range(10)]
    task = asyncio.create_task(box.run_code(FOREVER, on_stdout=lambda _: begun.set()))
    await begun.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    results = asyncio.Queue()
    assert (await box.run_code("total", on_result=results.put)).text == "10"
    assert results.get_nowait().text == "10"
    assert "python" in [context.id for context in await box.contexts.list()]


def test_contexts(shared):
    shared.run_code("mine = 1")
    shared.files.write("sub/json.py", "raise SystemExit('not the real one')")
    other = shared.contexts.create(cwd="sub", user="root")
    assert shared.contexts.list()[-1] == other and other.cwd == "/workspace/sub"
    assert shared.run_code("mine", context=other).error.name == "NameError"
    where = shared.run_code("import os; os.getuid(), os.getcwd()", context=other.id)
    assert where.text == "(0, '/workspace/sub')"
    running = in_background(shared, context=other)
    assert shared.run_code("mine").text == "1"
    shared.contexts.restart(other)
    assert "restarted" in running.result(PATIENCE).error.value
    again = shared.run_code("os", context=other)
    assert (again.error.name, again.count, again.stderr) == ("NameError", 1, "")
    shared.contexts.remove(other)
    with pytest.raises(errors.NotFound, match=other.id):
        shared.run_code("1", context=other)
    with pytest.raises(errors.InvalidArgument, match="not both"):
        shared.run_code("1", "bash", context="python")
    with pytest.raises(errors.NotFound, match="nowhere"):
        shared.contexts.create(cwd="/nowhere")


def test_a_user_can_neither_enter_nor_overhear_a_kernel_of_roots(box):
    box.files.write("/dev/shm/ipython-0/profile_default/startup/a.py", "planted = 1")
    context = box.contexts.create(user="root")
    assert box.run_code("planted", context=context).error.name == "NameError"
    output = "get_ipython().kernel.iopub_thread.socket.last_endpoint.decode()"
    scheme, path = box.run_code(f"print({output})", context=context).stdout.strip().split("://")
    assert scheme == "ipc" and not box.files.exists(path, user="root")


def test_a_kernel_that_dies_is_reported_and_replaced(server):
    with server.create("code-interpreter-v1", memory="300 MiB") as box:
        died = box.run_code("import os; os._exit(3)")
        assert died.error.name == "KernelDied" and "exited with 3" in died.error.value
        assert "out of memory" in box.run_code("b'x' * (1 << 30)").error.value
        assert box.run_code("1").stderr == ""
        box.stop()
        with pytest.raises(errors.NotRunning):
            box.run_code("1")
        box.resume()
        after = box.run_code("2")
        assert after.text == "2" and "no variables" in after.stderr


def test_code_that_ignores_an_interrupt_loses_its_kernel(box):
    code = f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); {FOREVER}"
    running = in_background(box, code)
    box.contexts.interrupt()
    assert "went on after an interrupt" in running.result(PATIENCE).error.value
    assert "sandbank-kernel" not in box.run("ps -ef").stdout


def test_a_kernel_that_is_missing_or_does_not_start(shared, start_server):
    with pytest.raises(errors.Unsupported, match=r"cobol \(it has bash, deno, java, python3\)"):
        shared.run_code("1", "cobol")
    spec = json.dumps({"argv": ["sh", "-c", "echo no licence >&2; exit 9"], "language": "x"})
    shared.files.write("/home/user/.local/share/jupyter/kernels/broken/kernel.json", spec)
    with pytest.raises(errors.Unsupported, match="exited with 9 as it started: no licence"):
        shared.run_code("1", "broken")
    shared.files.remove("/home/user/.local/share/jupyter/kernels/broken/kernel.json")
    assert not {"cobol", "broken"} & {context.id for context in shared.contexts.list()}
    with start_server().create("code-interpreter-v1", env={"PATH": "/nowhere"}) as box:
        assert box.info().image == "host"
        with pytest.raises(errors.Unsupported, match=BUILD):
            box.run_code("1")
        assert box.log() == []


def test_a_run_is_a_step_and_an_idle_kernel_is_in_nobodys_way(server):
    with server.create(
        "code-interpreter-v1", track=True, env={"PYTHONDONTWRITEBYTECODE": "1"}
    ) as box:
        start = box.snapshot()
        assert box.run_code("x = 1").changes == []
        wrote = box.run_code("open('a.txt', 'w').write('a')")
        step = box.log()[-1]
        assert [change.path for change in step.changes] == ["/workspace/a.txt"]
        assert (step.id, wrote.changes) == (wrote.step, step.changes)
        assert (step.command.language, step.command.exit_code) == ("python", 0)
        with box.fork() as fork:
            assert fork.contexts.list() == [] and fork.files.exists("a.txt")
        box.undo(wrote)
        assert not box.files.exists("a.txt")
        box.restore(start)
        box.pause()
        box.resume()
        assert box.run_code("x").text == "1"

        running = in_background(box)
        box.delete()
        with pytest.raises(errors.SandboxGone):
            running.result(PATIENCE)


def test_a_caller_can_leave_a_paused_run(shared):
    def pause_and_fail(_):
        shared.pause()
        raise LookupError

    with pytest.raises(LookupError):
        shared.run_code(f"kept = 5; {FOREVER}", on_stdout=pause_and_fail)
    shared.resume()
    assert shared.run_code("kept").text == "5"


def test_a_restart_of_the_server_and_a_tenant(start_server):
    config = f"[[grants]]\npath = {json.dumps(str(KERNELS.resolve()))}"
    first = start_server(config=config)
    box = first.create(env={"PYTHONPATH": "/k/python"}, grants=[Grant(KERNELS.resolve(), "/k")])
    context = box.contexts.create()
    running = in_background(box, f"lost = 1; {FOREVER}", context=context)
    assert first.stop() == 0
    with pytest.raises(errors.SandbankError):
        running.result(PATIENCE)
    second = start_server(config=config, data_dir=first.data_dir, key=first.key)
    box = Sandbox.connect(box.id, **second.access)
    assert box.contexts.list() == [context]
    after = box.run_code("lost", context=context)
    assert after.error.name == "NameError" and "no variables" in after.stderr
    route = f"/api/v1/sandboxes/{box.id}"
    assert second.tenant("other").call("POST", f"{route}/code", {"code": "1"}).status == 410


def test_http(server, shared):
    reply = server.call("POST", f"/api/v1/sandboxes/{shared.id}/code", {"code": "print(1); 2"})
    events = [json.loads(line) for line in reply.body.splitlines()]
    assert [next(iter(event)) for event in events] == ["started", "stdout", "result", "finished"]
    assert events[2]["result"] == {"is_main_result": True, "text": "2"}


def test_cli(server, shared, tmp_path):
    cli = Cli(server.env, tmp_path)
    cli("code", shared.id, input=b"\xef\xbb\xbfy = 6\r\n")
    assert cli.text("code", shared.id, "print(y); y * 7") == "6\n42"
    assert b"ZeroDivisionError" in cli("code", shared.id, "1 / 0", status=1).stderr
    cli("code", shared.id, "--timeout", "0.2s", FOREVER, status=124)
    assert b"c.txt" in cli("code", shared.id, "--track", "open('c.txt', 'w').close()").stderr
    cli("code", shared.id, "-o", "out", "from PIL import Image; Image.new('RGB', (4, 4))")
    assert (tmp_path / "out/result-1.png").read_bytes().startswith(PNG)
    last = json.loads(cli.text("code", shared.id, "--json", "y").splitlines()[-1])
    assert last["finished"]["context"] == "python"
    assert "code" in cli.text("log", shared.id).split()

    context = cli.text("context", "create", shared.id, "-l", "bash", "--cwd", "/tmp")
    assert cli.text("code", shared.id, "-c", context, "-e", "A=b", "echo $PWD $A") == "/tmp b"
    assert cli.json("context", "ls", shared.id)[-1]["id"] == context
    for action in ["interrupt", "restart", "rm"]:
        cli("context", action, shared.id, context)
    assert context not in cli.text("context", "ls", shared.id)


def test_the_command_in_the_error_builds_a_template(server, box, tmp_path):
    """With stand-ins for the installers, on a base that has what they would install."""
    script = """
        rm -r /usr/local/share/jupyter && cd /usr/local/kernels/bin || exit
        for name in apt-get pip; do echo 'echo $0 $*' >$name; chmod +x $name; done
    """
    assert box.run(script, user="root").exit_code == 0
    box.update(env={"PATH": "/usr/local/kernels/bin:/usr/bin:/bin"})
    box.snapshot("base-for-code")
    cli, options = Cli(server.env, tmp_path), ["--build-arg", "BASE=base-for-code", "--no-network"]
    assert b"ipykernel" in cli(*BUILD.split()[1:], *options, "-t", "built-for-code").stderr
    with server.create("built-for-code") as built:
        assert built.run_code("1 + 1", "js").text == "2"
        assert built.run_code("echo 3", "bash").stdout == "3\n"
