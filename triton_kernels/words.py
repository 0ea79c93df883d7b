"""Keeps a few integers in shared memory, for Gluon kernels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def store_words(buffer: gl.shared_memory_descriptor, values: gl.tuple) -> None:
    gl.static_assert(len(values) <= buffer.shape[0], "the buffer is too short")
    index = gl.arange(0, buffer.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    words = gl.zeros_like(index)
    for word in gl.static_range(len(values)):
        words = gl.where(index == word, values[word], words)
    buffer.store(words)


@gluon.jit
def load_words(buffer: gl.shared_memory_descriptor) -> gl.tuple:
    # Every thread reads the whole buffer, so picking a word moves no data.
    COUNT: gl.constexpr = buffer.shape[0]
    layout: gl.constexpr = gl.BlockedLayout([COUNT], [32], [gl.num_warps()], [0])
    words, index = buffer.load(layout), gl.arange(0, COUNT, layout)
    values: gl.tuple = ()
    for word in gl.static_range(COUNT):
        values += (gl.sum(gl.where(index == word, words, 0)),)
    return values
