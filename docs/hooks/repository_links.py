"""MkDocs hook: make links that leave docs/ work on the site, as they do in the repository.

Each linked file is added to the site under `repository/`, and the links are rewritten.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_REPOSITORY = Path(__file__).parents[2]
_SERVED_SUFFIXES = (".html", ".csv", ".txt", ".png", ".gif")  # Others are served as plain text.
# A code block or span, which is left as it is, or else the path of a relative link.
_CODE_OR_LINK = re.compile(r"(?s:^```.*?^```)|`[^`\n]*`|(?<=[^\\]\]\()([^)#:\s]+)(?=[)#])", re.M)


def _get_source_path(file: File) -> str:
    return Path(file.abs_src_path or "").relative_to(_REPOSITORY).as_posix()


def _resolve_link(file: File, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(_get_source_path(file)), link))


def _get_site_path(source_path: str) -> str:
    if source_path.startswith("docs/"):
        return source_path.removeprefix("docs/")
    if source_path.endswith(".md"):  # MkDocs would build README.md as its directory's index.html.
        return f"repository/{source_path.lower()}"
    return f"repository/{source_path}" + ".txt" * (not source_path.endswith(_SERVED_SUFFIXES))


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = list(files.documentation_pages())
    while pages:
        page = pages.pop()
        for link in filter(None, _CODE_OR_LINK.findall(page.content_string)):
            source_path = _resolve_link(page, link)
            site_path, path = _get_site_path(source_path), _REPOSITORY / source_path
            is_inside = not source_path.startswith(("../", "/"))
            if is_inside and path.is_file() and site_path not in files.src_uris:
                file = File(site_path, None, config.site_dir, config.use_directory_urls)
                file.abs_src_path = str(path)
                files.append(file)
                if file.is_documentation_page():
                    pages.append(file)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def rewrite_link(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        site_path = _get_site_path(_resolve_link(page.file, match[1]))
        return posixpath.relpath(site_path, posixpath.dirname(page.file.src_uri) or ".")

    return _CODE_OR_LINK.sub(rewrite_link, markdown)
