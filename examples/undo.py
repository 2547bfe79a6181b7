"""See what a command changed, try a repair in a fork, and undo the command."""

from sandbank import Sandbox

with Sandbox.create() as box:
    box.files.write("sales.csv", "north,3\nsouth,5\nwest,8\n")
    box.files.write("notes.txt", "keep me\n")

    result = box.run("sed -i /south/d sales.csv; rm notes.txt; date >done.txt", track=True)
    for change in result.changes:
        print(change.kind, change.path)
    print(box.patch(result.before))

    with box.fork() as trial:
        trial.undo(result, paths=["notes.txt"])
        print("in the fork:", [info.name for info in trial.files.list()])

    box.undo(result)
    print("after the undo:", len(box.files.read("sales.csv").splitlines()), "rows")
