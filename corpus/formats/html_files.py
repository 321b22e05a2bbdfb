"""HTML pages, each of which is one document."""

from collections.abc import Iterator

from topicmill.corpus.readers.lines import InputFile, PendingBatch
from topicmill.corpus.readers.records import create_record_parser
from topicmill.corpus.settings import InputSettings

_INVISIBLE = "script, style, template, noscript, iframe, svg, rt, [hidden]"
_BLOCKS = (
    "address, article, aside, blockquote, br, button, caption, center, dd, details, div, dl, dt,"
    " fieldset, figcaption, figure, footer, form, h1, h2, h3, h4, h5, h6, header, hr, img, label,"
    " legend, li, main, nav, ol, option, p, pre, section, summary, sup, table, td, textarea, th,"
    " tr, ul"
)


def read_html(file: InputFile, settings: InputSettings) -> Iterator[PendingBatch]:
    """Yield the visible text of the page's body, with the field `title`."""
    from selectolax.lexbor import LexborHTMLParser

    markup = file.read_document()
    try:
        page = LexborHTMLParser(markup.decode())
    except UnicodeDecodeError as error:
        if b"charset" not in markup[:1024].lower():
            raise file.create_error("", file.encoding_message) from error
        page = LexborHTMLParser(markup, encoding=True)  # in the encoding that the page declares
    for node in reversed(page.css(_INVISIBLE)):  # descendants before their ancestors
        node.decompose()
    for node in page.css(_BLOCKS):  # inline elements, such as <b>, do not separate words
        node.insert_before("\n")
        node.insert_after("\n")
    title = page.css_first("title")
    record = {
        "id": file.id_prefix[:-1],
        "title": " ".join(title.text().split()) if title else "",
        "text": page.body.text().strip() if page.body else "",
    }
    parser = create_record_parser(file, settings, list(record), "page")
    return parser.split_into_batches([(record, 1, len(record["text"]))], {})
