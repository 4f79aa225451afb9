"""Codes packed in 32-bit words, the earliest in the lowest bits, and rearranged without being unpacked."""

import numpy as np

_STRIP = 64  # rows that a transpose moves at a time, so that what it reads stays in the cache


def words_for(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def transposed(array: np.ndarray) -> np.ndarray:
    """A contiguous copy."""
    result = np.empty(array.shape[::-1], array.dtype)
    for start in range(0, len(array), _STRIP):
        result[:, start : start + _STRIP] = array[start : start + _STRIP].T
    return result


def unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """A byte for each code of each row."""
    codes = np.ascontiguousarray(words).view(np.uint8)
    return codes if bits == 8 else np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)


def in_order(words: np.ndarray, bits: int, order: np.ndarray) -> np.ndarray:
    """Of [words, outputs], where each column holds an output's codes: the same, with the codes in this order."""
    result, per_word = np.zeros_like(words), 32 // bits
    for place in range(per_word):
        sources, places = np.divmod(order[place::per_word], per_word)
        codes = words[sources]
        codes >>= (places * bits).astype(np.uint32)[:, None]
        codes &= (1 << bits) - 1
        codes <<= place * bits
        result[: len(codes)] |= codes
    return result
