"""TensorBoard events as bytes, to append to a log."""

import struct
import time
from collections.abc import Mapping

from bdqn_jax.imports import postponed

with postponed("google.cloud.storage"):
    from tensorboardX.proto import event_pb2, summary_pb2
    from tensorboardX.record_writer import masked_crc32c


def header(step: int) -> bytes:
    """The records that open an events file. Readers forget what older files say after `step`."""
    start = _record(step=step + 1, session_log={"status": "START"})
    return _record(file_version="brain.Event:2") + 2 * start  # Some skip the first that they see.


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    """A record of some tagged values."""
    summary = summary_pb2.Summary(value=[{"tag": k, "simple_value": v} for k, v in values.items()])
    return _record(step=step, summary=summary)


def _record(**fields: object) -> bytes:
    event = event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(event)), event
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
