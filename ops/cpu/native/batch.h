// The kernels' own copy of a batch, checked once so that they can trust its indices. Mirrors ops/batch.py.
#pragma once

#include "rows.h"

namespace PW_ISA {

constexpr int kNoToken = -1;
constexpr int kNullSlot = 0;
constexpr int kTopLogprobs = 20;
constexpr int kPage = 16;  // positions in a page of the cache, which divides every block size

struct Token {
  int32_t id, position, slot, span, window_slot, gather_slot;
  int32_t coordinates[3], group_start, group_end;
};

struct Span {
  int32_t first, start, end, table, source_length, source_table, window_table, adapter;
  int32_t state_from, state_to, state_end, snapshot, snapshot_end;
};

enum class Entropy : int32_t { kOff, kSampling, kModel };

struct Pick {
  int32_t row, given;
  uint32_t key_low, key_high;
  int32_t history, history_length, held, held_length, mask, prompt_length;
  float temperature;
  int32_t top_k;
  float top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int32_t logprobs, top_logprobs;
  Entropy entropy;
  int32_t biased, biased_length;
  int32_t candidates, candidates_length, candidates_to;
};

class Batch {
 public:
  Batch(int max_tokens, int max_spans, int max_picks, int block_size, int vocabulary)
      : block_size(dimension(block_size)),
        vocabulary(dimension(vocabulary)),
        token_count{live_tokens_, 0, dimension(max_tokens)},
        pick_count{live_picks_, 0, dimension(max_picks)},
        max_spans_(dimension(max_spans)) {
    require(block_size % kPage == 0, "the block size must be a multiple of 16");
  }

  // A batch that fails its checks is left empty.
  void upload(const int32_t* words, size_t size) {
    try {
      copy(words, size);
      check();
    } catch (...) {
      tokens.clear(), spans.clear(), picks.clear();
      *live_tokens_ = *live_picks_ = 0;
      throw;
    }
    *live_tokens_ = tokens.size();
    *live_picks_ = picks.size();
  }

 private:
  std::shared_ptr<int> live_tokens_ = std::make_shared<int>(0), live_picks_ = std::make_shared<int>(0);

 public:
  const int block_size, vocabulary;
  const Count token_count, pick_count;
  std::vector<Token> tokens;
  std::vector<Span> spans;
  std::vector<Pick> picks;
  std::vector<int32_t> heap;
  // One past the largest of each, for operations to hold against their own operands.
  int64_t ids = 0, positions = 0, coordinates = 0, slots = 0, window_slots = 0, state_slots = 0;

 private:
  void copy(const int32_t* words, size_t size) {
    require(size >= 4, "the batch has no counts");
    size_t at = 4;
    const auto section = [&](auto& records, int live, int most) {
      const size_t end = at + most * sizeof records[0] / 4;
      require(0 <= live && live <= most && end <= size, "a count is beyond the batch's capacity");
      records.resize(live);
      if (live) std::memcpy(records.data(), words + at, live * sizeof records[0]);
      at = end;
    };
    const int heap_words = words[3];
    section(tokens, words[0], token_count.most);
    section(spans, words[1], max_spans_);
    section(picks, words[2], pick_count.most);
    section(heap, heap_words, heap_words);
  }

  void check() {
    ids = positions = coordinates = slots = window_slots = state_slots = 0;
    for (const Token& token : tokens) {
      require(token.id >= 0 && token.position >= 0 && token.slot >= 0 && token.window_slot >= 0,
              "a token's id, position or slot is negative");
      ids = std::max(ids, token.id + int64_t{1});
      positions = std::max(positions, token.position + int64_t{1});
      slots = std::max(slots, token.slot + int64_t{1});
      window_slots = std::max(window_slots, token.window_slot + int64_t{1});
      for (const uint32_t coordinate : token.coordinates)  // a negative one is then beyond any table
        coordinates = std::max(coordinates, coordinate + int64_t{1});
    }
    size_t first = 0;
    for (const Span& span : spans) {
      require(span.first == int64_t(first) && 0 <= span.start && span.start < span.end, "the spans are out of order");
      first += dimension(span.end) - span.start;
      const int64_t own = check_table(span.table, span.end);
      const int64_t source = check_table(span.source_table, span.source_length ? dimension(span.source_length) : 0);
      const int64_t window = span.window_table == span.table ? own : check_table(span.window_table, span.end);
      slots = std::max({slots, own, source}), window_slots = std::max(window_slots, window);
      check_recurrence(span);
    }
    require(first == tokens.size(), "the spans do not cover the tokens");
    for (const Pick& pick : picks) {
      require(0 <= pick.row && pick.row < int(tokens.size()), "a pick's row is not in the batch");
      require(0 <= pick.top_logprobs && pick.top_logprobs <= kTopLogprobs, "too many top log-probabilities");
      check_list(pick.history, pick.history_length);
      check_list(pick.held, pick.held_length);
      check_list(pick.biased, 2 * int64_t{pick.biased_length});
      check_list(pick.candidates, pick.candidates_length);
      if (pick.mask >= 0) check_list(pick.mask, ceil_div(vocabulary, 32));
    }
  }

  void check_list(int64_t offset, int64_t length) const {
    require(offset >= 0 && length >= 0 && offset + length <= int64_t(heap.size()), "a list is outside the heap");
  }

  // Returns one past its largest slot.
  int64_t check_table(int offset, int length) const {
    const int blocks = ceil_div(length, block_size);
    check_list(offset, blocks);
    int64_t end = 0;
    for (int i = 0; i < blocks; ++i) {
      require(heap[offset + i] >= 0, "a block's number is negative");
      end = std::max(end, (heap[offset + i] + int64_t{1}) * block_size);
    }
    return end;
  }

  void check_recurrence(const Span& span) {
    for (const int slot : {span.state_from, span.state_to, span.snapshot}) {
      require(slot >= 0, "a slot of state is negative");
      state_slots = std::max(state_slots, slot + int64_t{1});
    }
    const auto reached = [&](int slot, int end) { return slot == kNullSlot || (span.start < end && end <= span.end); };
    require(reached(span.state_to, span.state_end) && reached(span.snapshot, span.snapshot_end),
            "a state is to be stored outside its span");
  }

  const int max_spans_;
};

}  // namespace PW_ISA
