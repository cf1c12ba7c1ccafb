"""The one change that the page can make: a tag on an episode."""

import json
import threading

from collector._types import JsonObject
from collector.curate.tag import write_tags
from collector.curate.target import home_of
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import StoredEpisode
from collector.errors import NotFoundError, UsageError
from collector.view.table import EpisodeList

MAX_TAG_BYTES = 2**14


class Tagging:
    def __init__(self, data: Dataset, table: EpisodeList) -> None:
        home_of(data)  # Refuses now, and not at the first key, where tags have no place.
        self._data, self._table, self._lock = data, table, threading.Lock()

    def apply(self, body: bytes) -> JsonObject:
        """Take `id`, `key` and `value`; return the `previous` value, with which it can be undone.

        Values travel as JSON text, since a browser would round large numbers. null removes the key.
        """
        try:
            asked = json.loads(body)
            id, key, value = asked["id"], asked["key"], json.loads(asked["value"])
        except (ValueError, TypeError, KeyError, RecursionError):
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
            write_tags(self._data, [id], {key: value})
            self._table.look_again()
        return {"previous": json.dumps(episode.part.metadata.get(key))}
