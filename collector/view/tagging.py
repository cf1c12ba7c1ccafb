"""The one change that the page can make: a tag on an episode."""

import json
import threading

import numpy as np

from collector._types import JsonObject
from collector.curate.tag import write_tags
from collector.curate.target import home_of
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import StoredEpisode
from collector.errors import NotFoundError, UsageError
from collector.index.additions.comparing import exact_value
from collector.index.clips import cuts_of
from collector.view.table import EpisodeList

MAX_TAG_BYTES = 2**14


class Tagging:
    def __init__(self, data: Dataset, table: EpisodeList) -> None:
        #: Where the tags go. This refuses now, and not at the first key, if they have no place.
        self.home = home_of(data).folder.path
        self._data, self._table, self._lock = data, table, threading.Lock()

    def apply(self, body: bytes) -> JsonObject:
        """Take `id`, `key` and `value`; return what is `stored`, and the `previous` value for undo.

        Values travel as JSON text, since a browser would round large numbers. null removes the key.
        In place of `value`, `typed` has what the user typed. A clip's tag goes to its episode.
        """
        try:
            asked = json.loads(body)
            id, key = asked["id"], asked["key"]
            value = exact_value(asked["typed"]) if "typed" in asked else json.loads(asked["value"])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            id = key = None
        if not isinstance(id, str) or not isinstance(key, str):
            raise UsageError("Expected a JSON object with the texts id, key and value.")
        if not key:
            raise UsageError("A tag needs a name. Write key=value, or a key alone for true.")
        with self._lock:
            self._table.catch_up()
            episode = StoredEpisode.find(view_of(self._data).catalog, id)
            if episode is None:
                raise NotFoundError(f"Episode {id[:64]} is no longer in the dataset.")
            cuts = cuts_of(episode.index.subset(np.array([episode.position])))
            whole = cuts.source.part(cuts.position.item())
            write_tags(self._data, [whole.id], {key: value})
            self._table.look_again()
        stored = json.dumps(value, ensure_ascii=False)
        return {"previous": json.dumps(whole.metadata.get(key)), "stored": stored}
