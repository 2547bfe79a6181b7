"""Write a file in a new sandbox and run it. No server has to be running."""

from sandbank import Sandbox

with Sandbox.create() as box:
    box.files.write("hello.sh", '#!/bin/sh\necho "hello from $(id -un) in $PWD"\n', mode=0o755)
    print(box.run("./hello.sh").stdout, end="")
