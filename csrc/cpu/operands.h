// Packs a tile's rows of the tensors for their products. A roomy thread packs each once and keeps it. A lean thread has
// one buffer for them all, and packs each just before its product.
#pragma once

#include "cpu/tile.h"

namespace packattn::cpu::PACKATTN_ISA {

// A roomy thread packs here the chunk's rows of the keys or values, or a panel's of the queries or their like.
template <class T>
void keep_keys(Tile<T>& tile, const Operand& keys) {
  if (keys.lean) return;
  const T* const* rows = tile.list_keys(*keys.tensor);
  if (keys.by_row.data) pack_right(rows, tile.chunk.count, keys.size, keys.by_row);
  if (keys.by_size.data && keys.by_size.data != keys.by_row.data && !tile.thin())
    pack_left(rows, tile.chunk.count, keys.size, keys.by_size);
}

template <class T>
void keep_queries(Tile<T>& tile, const Panel& panel, const Operand& queries) {
  if (queries.lean) return;
  const T* const* rows = tile.list_queries(*queries.tensor, panel);
  if (queries.by_row.data) pack_right(rows, panel.rows, queries.size, queries.by_row);
  if (!tile.thin()) pack_transposed(rows, panel.rows, queries.size, queries.by_size);
}

// result[key][row] = factor * (keys[key] . queries[row]), wherever the row's vector sees the key.
template <class T>
void multiply_pairs(Tile<T>& tile, const Panel& panel, const Operand& keys, const Operand& queries, float factor,
                    Matrix result, Pending& pending) {
  auto multiply_keys = [&](Span wanted, Matrix packed) {
    multiply({packed.data, packed.pitch, 1, queries.by_size, result, factor, false, pending}, wanted, panel.vectors,
             [&](Span some_keys) { return Extent{panel.vectors_seeing(some_keys), {0, words(keys.size)}}; });
  };
  if (!keys.lean) return multiply_keys(panel.keys, keys.by_size);

  pack_transposed(tile.list_queries(*queries.tensor, panel), panel.rows, queries.size, queries.by_size);
  const T* const* rows = tile.list_keys(*keys.tensor);
  for (int key = panel.keys.begin; key < panel.keys.end; key += Operand::kLeanKeys) {
    const Span some_keys = {key, std::min(key + Operand::kLeanKeys, panel.keys.end)};
    pack_left(rows + key, some_keys.size(), keys.size, keys.by_size);
    multiply_keys(some_keys, keys.by_size.numbered_from(key));
  }
}

// Each returns the right operand of a product that sums over a panel's rows, or over the keys that it sees. It holds
// until the next product.
template <class T>
Matrix queries_by_row(Tile<T>& tile, const Panel& panel, const Operand& queries) {
  if (queries.lean) pack_right(tile.list_queries(*queries.tensor, panel), panel.rows, queries.size, queries.by_row);
  return queries.by_row;
}

template <class T>
Matrix keys_by_row(Tile<T>& tile, const Panel& panel, const Operand& keys) {
  if (!keys.lean) return keys.by_row;
  pack_right(tile.list_keys(*keys.tensor) + panel.keys.begin, panel.keys.size(), keys.size, keys.by_row);
  return keys.by_row.numbered_from(panel.keys.begin / kPack);
}

}  // namespace packattn::cpu::PACKATTN_ISA
