"""Reference implementations of fastText's definitions, in pure Python and NumPy."""

import heapq
import struct

import numpy as np


def compute_fnv_hash(text):
    code = 2166136261
    for byte in text.encode():
        code = (code ^ (byte | 0xFFFFFF00 if byte > 127 else byte)) * 16777619 % 2**32
    return code


def list_subword_buckets(word, minn, maxn, bucket):
    padded_word = f"<{word}>"
    spans = [(i, i + n) for i in range(len(padded_word)) for n in range(max(minn, 1), maxn + 1)]
    valid_spans = [(i, j) for i, j in spans if j <= len(padded_word) and word != "</s>"]
    ngrams = [padded_word[i:j] for i, j in valid_spans if j - i > 1 or 0 < i < len(padded_word) - 1]
    return [compute_fnv_hash(ngram) % bucket for ngram in ngrams]


def list_word_ngram_buckets(words, max_length, bucket):
    codes, buckets = [(compute_fnv_hash(word) + 2**31) % 2**32 - 2**31 for word in words], []
    for i, code in enumerate(codes):
        for next_code in codes[i + 1 : i + max_length]:
            code = (code * 116049371 + next_code) % 2**64
            buckets.append(code % bucket)
    return buckets


def compute_huffman_paths(counts):
    """Return each leaf's (row, is_right) pairs. Ties prefer inner nodes, then later leaves."""
    heap = [(count, 1, -leaf, [leaf]) for leaf, count in enumerate(counts)]
    heapq.heapify(heap)
    paths = [[] for _ in counts]
    for row in range(len(counts) - 1):
        left, right = heapq.heappop(heap), heapq.heappop(heap)
        for leaf in left[3] + right[3]:
            paths[leaf].append((row, leaf in right[3]))
        heapq.heappush(heap, (left[0] + right[0], 0, row, left[3] + right[3]))
    return paths


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def compute_probabilities(loss, scores, counts):
    if loss == "softmax":
        return np.exp(scores) / np.exp(scores).sum()
    if loss == "hs":
        paths = compute_huffman_paths(counts)
        return np.array([np.prod([sigmoid(scores[r] * (2 * s - 1)) for r, s in p]) for p in paths])
    return sigmoid(np.floor(scores * 32) / 32)


def apply_sgd_step(outputs, hidden, rows, targets, rate, softmax=False):
    """Update the output rows in place, and return the update of the hidden vector."""
    scores = outputs[rows] @ hidden
    errors = rate * (
        targets - (compute_probabilities("softmax", scores, ()) if softmax else sigmoid(scores))
    )
    grad = errors @ outputs[rows]
    outputs[rows] += np.outer(errors, hidden)
    return grad


def encode_bin_file(model, loss, words, labels, inputs, outputs, minn, maxn, word_ngrams):
    """Return the bytes of a .bin file. `words` and `labels` map strings to counts."""
    enum_values = (
        ["hs", "ns", "softmax", "ova"].index(loss) + 1,
        ["cbow", "sg", "sup"].index(model) + 1,
    )
    dim, bucket = inputs.shape[1], len(inputs) - len(words)
    settings = dim, 5, 5, 1, 5, word_ngrams, *enum_values, bucket, minn, maxn
    data = struct.pack("<14id", 793712314, 12, *settings, 100, 1e-4)
    sizes = len(words) + len(labels), len(words), len(labels), sum((words | labels).values()), -1
    data += struct.pack("<3i2q", *sizes)
    for entry, count in (words | labels).items():
        data += entry.encode() + struct.pack("<xqb", count, entry in labels)
    for matrix in inputs, outputs:
        data += struct.pack("<x2q", *matrix.shape) + matrix.astype("<f4").tobytes()
    return data
