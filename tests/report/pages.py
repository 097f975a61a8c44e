"""Reading a page, and the curves in a checkpoint, as the report's tests do."""

from html.parser import HTMLParser
from pathlib import Path

from lightning_gradkit.report.checkpoints import load_run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.texts.append(data)

    def after(self, text):
        return self.texts[self.texts.index(text) + 1]


def curves_of(trainer, kind="loss"):
    """For each series of a kind, its values by step."""
    trainer.save_checkpoint("curves.ckpt")
    named = load_run("curves.ckpt").curves.of(kind)
    return {name: dict(zip(each.steps.tolist(), each.means.tolist(), strict=True)) for name, each in named.items()}
