"""What Caffe's forks add to its schema: one `.schema` file here for each family of them.

A file has the notation of protobuf_schema.py, in which `message LayerParameter` adds fields to
that message. Forks disagree on fields' numbers, but a prototxt has only names and a caffemodel is
read for its blobs alone. So the numbers are our own, from 9001, and a message that two forks share
has the fields of both. Two more kinds of line name a type, and the messages with its options:

layer Interp interp                       it reads interp_param
data_layer ImageSegData image_data transform
"""

from importlib.resources import files

_LINES = [
    line.partition("#")[0]
    for file in sorted(files(__package__).iterdir(), key=lambda each: each.name)
    if file.name.endswith(".schema")
    for line in file.read_text(encoding="utf-8").splitlines()
]
_TYPE_LINES = ("layer ", "data_layer ")
_TYPES = [line.split() for line in _LINES if line.startswith(_TYPE_LINES)]

SCHEMA = "\n".join(line for line in _LINES if not line.startswith(_TYPE_LINES))
MESSAGES = {name: " ".join(messages) for _, name, *messages in _TYPES}
DATA_TYPES = [name for kind, name, *_ in _TYPES if kind == "data_layer"]
