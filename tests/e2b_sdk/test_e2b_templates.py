"""E2B's snapshots and templates."""

import io
import select
import socket

import pytest
from e2b import Sandbox, SandboxException, Template, TemplateException

from sandbank import Images
from support.e2b import E2b, listed
from support.images import saved_by_new_docker, saying


@pytest.fixture
def note_in(make_sbx, native):
    return lambda template: native(make_sbx(template)).files.read("note")


def test_a_snapshot_with_no_name_goes_by_its_id_and_outlives_its_sandbox(sbx, native, make_sbx):
    native(sbx).files.write("note", "one")
    snapshot = sbx.create_snapshot()
    id, tag = snapshot.snapshot_id.split(":")
    assert (tag, snapshot.names) == ("default", [])
    sbx.kill()
    assert snapshot in listed(Sandbox.list_snapshots())
    copy = make_sbx(snapshot.snapshot_id)
    assert (copy.get_info().template_id, copy.get_info().name) == (id, None)
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]
    assert native(copy).run("echo $E2B_TEMPLATE_ID $(<note)").stdout == f"{id} one\n"


def test_a_name_moves_to_the_newest_snapshot_and_tags_keep_others(sbx, native, name, note_in):
    def save(text, as_name):
        native(sbx).files.write("note", text)
        return sbx.create_snapshot(name=as_name)

    first, tagged = save("old", name), save("tagged", f"my-team/{name}:V1")
    assert save("new", name.upper()) == first
    assert first.names == [first.snapshot_id] == [f"sandbank/{name}:default"]
    assert listed(sbx.list_snapshots(limit=1)) == [first, tagged]
    assert listed(Sandbox.list_snapshots(name=f"{name}:v1")) == [tagged]
    assert listed(Sandbox.list_snapshots(name=f"{name}-other")) == []
    assert (note_in(name), note_in(tagged.snapshot_id)) == ("new", "tagged")

    assert Template.assign_tags(f"{name}:v1", ["stable", "spare"]).tags == ["stable", "spare"]
    Template.remove_tags(name, ["spare", "v1"])
    assert {tag.tag for tag in Template.get_tags(name)} == {"default", "stable"}
    with pytest.raises(TemplateException, match="default"):
        Template.remove_tags(name, "default")
    assert Template.exists(name) and not Template.exists(f"{name}:v1")
    assert Template.get_info(name).names == [f"sandbank/{name}"]
    assert {"base", name} <= {template.template_id for template in listed(Template.list())}

    assert Sandbox.delete_snapshot(first.snapshot_id)
    with pytest.raises(SandboxException, match=r"404: template .* not found"):
        note_in(name)
    assert note_in(f"{name}:stable") == "tagged"
    assert Template.delete(name) and not Template.exists(name)
    for bad in ["base", "a b", "a:b:c", "sn0000000000000001"]:
        with pytest.raises(SandboxException, match="400: Invalid name"):
            sbx.create_snapshot(name=bad)


def test_each_tag_is_listed_as_a_build(sbx, name):
    def tags(**filters):
        return [build.tags for build in listed(Template.list_builds(name, **filters))]

    with pytest.raises(TemplateException, match="not found"):
        tags()
    for tag in ["default", "v1"]:
        sbx.create_snapshot(name=f"{name}:{tag}")
    assert sorted(tags(limit=1)) == [["default"], ["v1"]]
    assert tags(tags=["v1", "v2"], statuses=["error", "ready"]) == [["v1"]]
    assert tags(statuses=["building"]) == []


def test_sandbanks_own_snapshots_and_images_are_templates(box, server, native, make_sbx, name):
    box.files.write("note", "native")
    snapshot = box.snapshot(name=f"Odd {name}")
    assert native(make_sbx(snapshot.name)).files.read("note") == "native"
    assert not [one for one in listed(Sandbox.list_snapshots()) if snapshot.id in one.snapshot_id]

    image, images = f"localhost/{name}:1", Images(**server.access)
    images.import_archive(io.BytesIO(saved_by_new_docker(image, saying(name))))
    with Sandbox.create(image) as sbx:
        assert native(sbx).files.read("/said") == name
        assert Template.exists(image) and sbx.get_info().template_id == image
        with pytest.raises(TemplateException, match=r"403: .*sandbank image rm"):
            Template.delete(image)
    images.remove(image)


def test_an_unknown_template_is_never_pulled(start_server):
    with socket.create_server(("127.0.0.1", 0)) as registry:
        host = f"127.0.0.1:{registry.getsockname()[1]}"
        config = f'registries = [{{ host = "docker.io", mirror = "{host}" }}]'
        with E2b(start_server(config=config)).in_this_process():
            for template in ["absent", f"{host}/app", " ", "base:v2"]:
                with pytest.raises(SandboxException, match=r"404: template .* not found"):
                    Sandbox.create(template)
        assert select.select([registry], [], [], 0)[0] == []
