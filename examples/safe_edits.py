"""Eight threads edit one file at once. `if_version` keeps them from undoing each other's work."""

import json
from concurrent.futures import ThreadPoolExecutor

from sandbank import Sandbox, errors


def add_task(box: Sandbox, task: str) -> None:
    while True:
        try:
            with box.files.open("todo.json", "rb") as file:
                tasks = json.load(file)
            text = json.dumps([*tasks, task])
            box.files.write("todo.json", text, overwrite="replace", if_version=file.version)
            return
        except errors.VersionConflict:
            continue


with Sandbox.create() as box:
    box.files.write("todo.json", "[]")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_task, [box] * 8, [f"task {number}" for number in range(8)]))
    count = len(json.loads(box.files.read("todo.json")))
    print(f"{count} tasks, {8 - count or 'none'} lost")
