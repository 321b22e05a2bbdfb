"""The report: one HTML page with embedded data, style sheet and scripts."""

import hashlib
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from os import PathLike
from pathlib import Path

from topicmill.analysis.report.data import build_report_data
from topicmill.analysis.run_files import (
    PREVIEW_REPORT_NAME,
    REPORT_NAME,
    ModelLocation,
    is_report,
    list_model_inputs,
)
from topicmill.analysis.search.index import SearchIndex
from topicmill.analysis.search.indexing import get_default_index_path, open_index
from topicmill.corpus.outputs import check_output_path, choose_output_format, open_output
from topicmill.models.base import TopicModel
from topicmill.models.model_file import CORPUS_NAME, MODEL_NAME

PAGE_DIRECTORY = Path(__file__).with_name("page")
SCRIPT_NAMES = "elements.js", "charts.js", "topic.js", "search.js", "page.js"


def get_default_report_path(model_path: Path) -> Path:
    location = ModelLocation.from_path(model_path)
    if location.is_final:
        return model_path.with_name(REPORT_NAME)
    return location.output / PREVIEW_REPORT_NAME


def check_report_path(output: Path, model_path: Path, overwrite: bool) -> None:
    """Raise unless a report may be written to `output`. It may replace an earlier report."""
    choose_output_format(output, ["html"])
    may_replace = overwrite or is_report(output)
    check_output_path(output, list_model_inputs(model_path), may_replace, "report")


@dataclass(frozen=True, repr=False)
class Report:
    """A self-contained HTML report, which notebooks display inline.

    Attributes
    ----------
    html : str
        The complete page.
    model_path : pathlib.Path
        The model file that the report describes.
    """

    html: str
    model_path: Path

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the page to a file.

        Parameters
        ----------
        path : str or os.PathLike
            The output file.
        overwrite : bool, default=False
            Whether to replace an existing file that is not a report.
        """
        check_report_path(Path(path), self.model_path, overwrite)
        with open_output(Path(path), "html", "report") as stream:
            stream.write(self.html.encode())

    def _repr_html_(self) -> str:
        attributes = 'sandbox="allow-scripts" style="width:100%;height:800px;border:0"'
        return f'<iframe {attributes} srcdoc="{escape(self.html)}"></iframe>'


def open_optional_index(
    model: TopicModel, path: Path | None, log: Callable[[str], None]
) -> SearchIndex | None:
    """Open or build the search index. Return None if there is neither an index nor a corpus."""
    if not path and not ModelLocation.from_path(model.path).is_final:
        log("No documents are shown until training has finished.")  # indexing reads the corpus
        return None
    if path or get_default_index_path(model).exists() or model.path.with_name(CORPUS_NAME).exists():
        return open_index(model, path, (), log)
    log("The model's directory has no corpus, so no documents are shown; add some with `index`.")
    return None


def build_report(model: TopicModel, index: SearchIndex | None, is_served: bool = False) -> Report:
    """Render the report. `is_served` enables the search view, which needs the server.

    The content security policy blocks all other scripts, and connections to any other server.
    """
    import jinja2  # slow to import

    path = model.path.resolve()
    title = path.parent.name if path.name == MODEL_NAME else path.stem
    if not (location := ModelLocation.from_path(path)).is_final:
        progress = location.describe_progress(model.training["passes"])
        title = f"{location.output.name} (unfinished, {progress})"
    script = "\n".join((PAGE_DIRECTORY / name).read_text(encoding="utf-8") for name in SCRIPT_NAMES)
    digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; script-src 'sha256-{digest}'"
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PAGE_DIRECTORY), autoescape=True
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    data = build_report_data(model, index, title) | {"served": is_served}
    policy += "; style-src 'unsafe-inline'; img-src data:" + "; connect-src 'self'" * is_served
    html = environment.get_template("report.html").render(data=data, script=script, policy=policy)
    return Report(html, path)
