"""Keep results in a bucket, with one call in place of this line inside the sandbox:

    s3fs $BUCKET:/reports /mnt/reports -o url=$AWS_ENDPOINT_URL -o passwd_file=/root/.passwd-s3fs

Set BUCKET, AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY first.
"""

import os
from dataclasses import replace

from sandbank import S3Mount, Sandbox

reports = S3Mount(
    os.environ["BUCKET"],
    prefix="reports",
    endpoint_url=os.environ["AWS_ENDPOINT_URL"],
    access_key_id=os.environ["AWS_ACCESS_KEY_ID"],
    secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
)

with Sandbox.create() as box:
    box.mount("/mnt/reports", replace(reports, read_only=False))
    box.run("echo total $((3 + 5 + 8)) >/mnt/reports/sales.txt")
    box.flush()

with Sandbox.create(mounts={"/mnt/reports": reports}) as box:
    print("a new sandbox reads:", box.run("cat /mnt/reports/sales.txt").stdout)
