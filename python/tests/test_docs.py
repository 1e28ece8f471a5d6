"""The README's code runs as it stands, and the manual's links lead somewhere."""

import os
import re
import subprocess

import kjit
import pytest
from c_library import BUILD, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def readme_blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_every_op_is_listed():
    listed = (ROOT / "docs/ops.md").read_text(encoding="utf-8")
    assert [op["op"] for op in kjit.list_ops() if f"`{op['op']}`" not in listed] == []


def test_the_cpp_program_prints_a_kernel(tmp_path):
    (source,) = readme_blocks("cpp")
    flags = ["-std=c++20", f"-I{ROOT / 'include'}", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}"]
    command = [os.environ.get("CXX", "c++"), *flags, "-xc++", "-", "-lkjit", "-o", tmp_path / "main"]
    subprocess.run(command, input=source, text=True, check=True)
    assert ".entry qkv_postprocess" in subprocess.check_output([tmp_path / "main"], text=True)


def test_the_python_op_runs(torch):
    names = {}
    exec(readme_blocks("python")[0], names)
    torch.testing.assert_close(names["y"], torch.nn.functional.rms_norm(names["x"], [4096], eps=1e-6))
