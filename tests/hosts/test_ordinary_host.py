"""Sandbank on Debian's own kernel, with systemd, cgroup v2 and one disk."""

import shlex

import pytest

from support.emulator import CHECK, INSTALL, PATIENCE, booted

pytestmark = pytest.mark.timeout(2 * PATIENCE)

READY = "curl -fs http://127.0.0.1:7263/ready"
SERVICE = "SANDBANK_URL=http://127.0.0.1:7263 SANDBANK_API_KEY=$(cat /var/lib/sandbank/api-key)"
NOTHING_IS_LEFT = "! pgrep ^sandbank && ! find /sys/fs/cgroup -name 'sandbank-*' | grep -q ."
# The suites whose results depend most on the kernel and the filesystem.
SUITES = "limits size nested files watch writes grants history_forks history_restore"


@pytest.fixture(
    scope="module", params=["stable", pytest.param("backports", marks=pytest.mark.long)]
)
def machine(request, tmp_path_factory):
    with booted(tmp_path_factory.mktemp("machine"), request.param) as machine:
        machine.run(INSTALL)
        print(machine.run("uname -r && sync"))
        yield machine


@pytest.fixture
def service(machine):
    machine.run("systemctl enable --now sandbank")
    machine.wait_until(READY)
    yield
    machine.run("systemctl disable --now sandbank")


def test_as_root(machine):
    machine.main_job("root", "", "limits hard_links system_folders large_writes")


def test_under_sudo(machine):
    machine.wait_until("! pgrep ^sandbank")
    machine.main_job("ann", "sudo", "")


def test_as_an_ordinary_user(machine):
    machine.main_job("ann", "", "limits")


@pytest.mark.long
def test_as_a_user_with_a_single_id(machine):
    machine.main_job("ben", "", "limits hard_links")


@pytest.mark.usefixtures("service")
def test_through_the_systemd_unit(machine):
    machine.main_job("root", SERVICE, "limits")


def test_in_a_privileged_container_with_other_processes(machine):
    inside = (
        "sleep 3000 & echo 1 >/sys/fs/cgroup/memory.oom.group; "
        f"{CHECK} readme_example hard_links shares_a_container; kill $!"
    )
    # The machine's own files, as the lower layer of the container's overlay.
    machine.run(f"""
        mkdir -p /srv/data /run/container/{{lower,upper,work,root}}; cd /run/container
        unshare --mount sh -ec '
            mount --bind -o ro / lower
            mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay root
            podman run --rm --privileged --network none --memory 512m --memory-swap 512m \\
                -v /srv/data:/data -v /payload:/payload -e SANDBANK_DATA_DIR=/data \\
                --rootfs "$PWD/root" sh -ec "$0"' {shlex.quote(inside)}""")


@pytest.mark.long
@pytest.mark.parametrize("user", ["root", "ann"])
def test_a_private_server_outlives_a_logout_but_not_its_session(machine, user):
    machine.wait_until(NOTHING_IS_LEFT)
    machine.over_ssh(user, f"{CHECK} leave_a_sandbox")
    # Ten seconds after a user's last session, systemd ends all else that is theirs.
    machine.run("sleep 15; systemctl daemon-reload")
    machine.over_ssh(user, f"{CHECK} it_still_runs limits")
    machine.run("systemctl stop 'session-*.scope'")
    machine.wait_until(NOTHING_IS_LEFT)
    machine.over_ssh(user, f"{CHECK} its_snapshot_is_whole")


@pytest.mark.long
@pytest.mark.parametrize("filesystem", ["ext4", "xfs", "btrfs"])
def test_a_data_folder_on_a_disk_of_its_own(machine, filesystem):
    machine.run(f"wipefs -aq /dev/vdc; mkfs.{filesystem} -q /dev/vdc; mount /dev/vdc /mnt")
    try:
        checks = "readme_example hard_links system_folders large_writes"
        machine.run(f"export SANDBANK_DATA_DIR=/mnt/data; sandbank doctor; {CHECK} {checks}")
    finally:
        machine.wait_until("umount /mnt && ! grep -qs ^/dev/vdc /proc/*/mounts")


@pytest.mark.long
@pytest.mark.parametrize("suite", SUITES.split())
def test_the_suites(machine, suite):
    chosen = "-m 'not large and not needs_tools' -k 'not subordinate and not single'"
    options = f"-q --tb=short -p no:cacheprovider --timeout=600 {chosen}"
    machine.run(f"cd /payload; python3 -m pytest {options} tests/*/test_{suite}.py")


@pytest.mark.long
@pytest.mark.usefixtures("service")
def test_a_power_cut(machine):
    machine.run(f"sync; {SERVICE} {CHECK} leave_a_sandbox commit_work")
    machine.cut_power()
    machine.boot()
    machine.wait_until(READY)
    machine.run(f"{SERVICE} {CHECK} its_snapshot_is_whole the_work_is_there")
