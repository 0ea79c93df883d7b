// cp.async and the bulk copy engine (TMA). A destination holds NaN from issue until the copy lands,
// and a copy lands as late as the program allows, so a missing wait shows as a wrong result.
#include <algorithm>
#include <utility>

#include "machine.h"

const char* tensor_map_type(int cuda_data_type) {
  static const char* names[] = {"u8",  "u16", "u32",  "s32", "u64", "s64", "f16",
                                "f32", "f64", "bf16", "f32", "f32", "f32"};
  if (cuda_data_type < 0 || cuda_data_type > 12) fault("tensor map data type %d not simulated", cuda_data_type);
  return names[cuda_data_type];
}

namespace {

void require_aligned(u64 address, u32 to, const char* what) {
  if (address % to) fault("misaligned: %s 0x%lx is not a multiple of %u", what, address, to);
}

Exec small_copy(const Instr& i) {
  bool sized = i.args.size() - i.has("L2::cache_hint") > 3;
  return per_lane([sized, args = i.args](Warp& w, u32 l) {
    u32 to = address_of(w, l, args[0]), bytes = w.r[args[2].row][l], valid = sized ? w.r[args[3].row][l] : bytes;
    if (sized && args[3].predicate) valid = (valid ^ args[3].negated) & 1 ? 0 : bytes;  // ignore-src
    u64 from = address_of(w, l, args[1]);
    if (valid > bytes) fault("cp.async source size %u exceeds %u", valid, bytes);
    require_aligned(to, bytes, "cp.async destination");
    std::array<u8, 16> data{};
    if (valid) {
      require_aligned(from, bytes, "cp.async source");
      memcpy(data.data(), device().global(from, valid), valid);
    }
    counters.bytes_read += valid;
    u8* memory = static_cast<u8*>(memset(w.block->write(to, bytes, false), kPoison, bytes));
    w.copies[l].open.push_back([=] { memcpy(memory, data.data(), bytes); });
  });
}

// One contiguous piece of a bulk copy. `global` is null where the box leaves the tensor.
struct Piece {
  u32 shared;
  u8* global;
  u32 bytes;
};

std::vector<Piece> box_pieces(const TensorMap& map, const s32* origin, u32 shared) {
  u32 element = type_bytes(tensor_map_type(map.type)), row_bytes = map.box[0] * element, rows = 1;
  u64 total = element;
  for (int d = 0; d < map.rank; ++d) {  // tensormap.replace checks nothing
    if (map.box[d] - 1 > 255 || !map.dims[d] || (d && map.strides[d - 1] % 16) || (total *= map.box[d]) > 228 << 10 ||
        row_bytes % 16)
      fault("invalid tensor map: dimension %d has size %u, box %u and a stride of %lu bytes", d, map.dims[d],
            map.box[d], d ? map.strides[d - 1] : element);
    if (map.element_strides[d] != 1) fault("tensor map element strides not simulated");
  }
  if (map.swizzle_bytes && row_bytes != map.swizzle_bytes)
    fault("a box row of %u bytes under a %u-byte swizzle is not simulated", row_bytes, map.swizzle_bytes);
  require_aligned(shared, 128, "TMA shared address");
  require_aligned(map.address + s64(origin[0]) * element, 16, "TMA global address");
  for (int d = 1; d < map.rank; ++d) rows *= map.box[d];
  std::vector<Piece> pieces;
  for (u32 row = 0; row < rows; ++row) {
    u64 base = map.address;
    bool inside = true;
    for (u32 d = 1, rest = row; d < map.rank; rest /= map.box[d++]) {
      s64 index = s64(origin[d]) + rest % map.box[d];
      inside &= index >= 0 && index < map.dims[d];
      base += index * map.strides[d - 1];
    }
    for (u32 column = 0; column < row_bytes; column += 16) {
      s64 first = s64(origin[0]) * element + column;
      u32 valid = inside && first >= 0 ? std::clamp<s64>(s64(map.dims[0]) * element - first, 0, 16) : 0;
      u32 at = swizzle(shared + row * row_bytes + column, map.swizzle_bytes);
      if (valid) pieces.push_back({at, device().global(base + first, valid), valid});
      if (valid < 16) pieces.push_back({at + valid, nullptr, 16 - valid});
    }
  }
  return pieces;
}

void start_load(Block& block, const std::vector<Piece>& pieces, u32 barrier, u8 fill) {
  for (auto& p : pieces) memset(block.write(p.shared, p.bytes, false), kPoison, p.bytes);
  block.in_flight.push_back({barrier & 0xFFFFFF, true, [=, &block] {
                               int total = 0;
                               for (auto& p : pieces) {
                                 u8* to = block.write(p.shared, p.bytes, false);
                                 if (p.global)
                                   memcpy(to, p.global, p.bytes);
                                 else
                                   memset(to, fill, p.bytes);
                                 total += p.bytes;
                               }
                               mbarrier_update(block, barrier, 0, -total);
                             }});
}

void start_store(Warp& w, u32 lane, const std::vector<Piece>& pieces, const std::string& reduction,
                 const std::string& type) {
  Block& block = *w.block;
  for (auto& p : pieces) block.begin_async_read(p.shared, p.bytes, block.fence_epoch);
  w.bulk_stores[lane].open.push_back([=, &block] {
    u32 element = type_bytes(type);
    for (auto& p : pieces) {
      block.end_async_read(p.shared, p.bytes);
      const u8* from = block.read(p.shared, p.bytes);
      if (!p.global) continue;
      if (reduction.empty()) {
        memcpy(p.global, from, p.bytes);
        continue;
      }
      for (u32 k = 0; k < p.bytes; k += element) {
        u64 a = 0, b = 0;
        memcpy(&a, p.global + k, element);
        memcpy(&b, from + k, element);
        a = combine(reduction, type, a, b);
        memcpy(p.global + k, &a, element);
      }
    }
  });
}

Exec bulk_copy(const Instr& i) {
  std::vector<std::string> spaces;
  std::string reduction, plain_type = i.types().empty() ? "u8" : i.types()[0];
  for (auto& mod : i.mods)
    if (mod == "global" || !mod.compare(0, 6, "shared")) spaces.push_back(mod);
  for (auto name : {"add", "min", "max", "and", "or", "xor", "inc", "dec"})
    if (i.has(name)) reduction = name;
  if (spaces.size() != 2 || (spaces[0] == "global") == (spaces[1] == "global")) return {};
  bool loads = spaces[1] == "global", tensor = i.has("tensor"), multicast = i.has("multicast::cluster"),
       remote = spaces[0] == "shared::cluster";
  return per_lane([=, args = i.args](Warp& w, u32 l) {
    const Operand& far = args[loads];
    u32 shared = address_of(w, l, args[!loads]);
    u64 global = address_of(w, l, far);
    std::vector<Piece> pieces;
    std::string type = plain_type;
    u8 fill = 0;
    if (tensor) {
      require_aligned(global, 64, "tensor map");
      TensorMap map;
      memcpy(&map, device().global(global, 128), sizeof map);
      if (map.rank != far.rows.size())
        fault("a tensor map of rank %d is used with %zu coordinates", map.rank, far.rows.size());
      s32 origin[5];
      for (int d = 0; d < map.rank; ++d)
        if ((origin[d] = w.r[far.rows[d]][l]) < 0 && !loads)
          fault("a TMA store needs non-negative coordinates, got %d", origin[d]);
      pieces = box_pieces(map, origin, shared);
      type = tensor_map_type(map.type);
      fill = map.nan_fill ? kPoison : 0;
    } else {
      u32 bytes = w.r[args[2].row][l];
      require_aligned(bytes, 16, "bulk copy size");
      require_aligned(shared, 16, "bulk copy shared address");
      require_aligned(global, 16, "bulk copy global address");
      if (bytes) pieces.push_back({shared, device().global(global, bytes), bytes});
    }
    for (auto& p : pieces)
      if (p.global) (loads ? counters.bytes_read : counters.bytes_written) += p.bytes;
    if (!loads) return start_store(w, l, pieces, reduction, type);
    size_t at = tensor ? 2 : 3;
    u32 barrier = address_of(w, l, args[at]);
    if (!multicast) return start_load(remote ? w.block->owner(shared) : *w.block, pieces, barrier, fill);
    EACH_LANE(rank, u16(w.r[args[at + 1].row][l])) start_load(w.block->owner(rank << 24), pieces, barrier, fill);
  });
}

Exec edit_tensor_map(const Instr& i) {
  if (i.has("cp_fenceproxy"))
    return per_lane([args = i.args](Warp& w, u32 l) {
      memcpy(device().global(address_of(w, l, args[0]), 128), w.block->read(address_of(w, l, args[1]), 128), 128);
    });
  return per_lane([field = i.mods[2], in_shared = i.has("shared::cta"), args = i.args](Warp& w, u32 l) {
    u64 address = address_of(w, l, args[0]), value = w.r[args.back().row][l];
    auto& map = *reinterpret_cast<TensorMap*>(in_shared ? w.block->read(address, 128) : device().global(address, 128));
    u32 d = w.r[args[1].row][l];
    static const u8 cuda_data_types[] = {0, 1, 2, 3, 4, 5, 6, 7, 10, 8, 9, 11, 12};
    if (field == "global_address")
      map.address = value;
    else if (field == "rank")
      map.rank = value + 1;
    else if (field == "box_dim")
      map.box[d] = value;
    else if (field == "global_dim")
      map.dims[d] = value;
    else if (field == "global_stride")
      map.strides[d] = value;
    else if (field == "element_stride")
      map.element_strides[d] = value;
    else if (field == "elemtype" && u32(value) < 13)
      map.type = cuda_data_types[u32(value)];
    else if (field == "swizzle_mode")
      map.swizzle_bytes = u32(value) ? 16 << u32(value) : 0;
    else if (field == "fill_mode")
      map.nan_fill = value;
    else if (field != "interleave_layout" || u32(value))
      fault("tensor map field %s not simulated", field.c_str());
  });
}

}  // namespace

Exec decode_async_copy(Instr& i) {
  if (i.op == "tensormap") return edit_tensor_map(i);
  if (i.op != "cp") return {};
  auto groups = i.has("bulk") ? &Warp::bulk_stores : &Warp::copies;
  if (i.has("prefetch")) return [](Warp&, u32) { return Step::Next; };
  if (i.has("commit_group")) return per_lane([groups](Warp& w, u32 l) { (w.*groups)[l].commit(); });
  if (i.has("wait_group"))
    return per_lane([groups, n = i.args[0].row](Warp& w, u32 l) { (w.*groups)[l].wait(w.r[n][l]); });
  if (i.has("wait_all"))
    return per_lane([](Warp& w, u32 l) {
      w.copies[l].commit();
      w.copies[l].wait(0);
    });
  if (i.has("bulk")) return bulk_copy(i);
  if (!i.has("mbarrier")) return small_copy(i);
  return per_lane([counts = i.has("noinc"), barrier = i.args[0]](Warp& w, u32 l) {
    Deferred earlier;  // each group lands once: at the mbarrier or at a wait_group, whichever is first
    auto share = [&](Deferred& group) {
      if (group.empty()) return;
      earlier.push_back([once = std::make_shared<Deferred>(std::move(group))] {
        for (auto& finish : std::exchange(*once, {})) finish();
      });
      group = {earlier.back()};
    };
    for (auto& group : w.copies[l].committed) share(group);
    share(w.copies[l].open);
    u32 address = address_of(w, l, barrier);
    if (!counts) mbarrier_update(*w.block, address, -1, 0);
    w.block->in_flight.push_back({address & 0xFFFFFF, false, [=, block = w.block] {
                                    for (auto& finish : earlier) finish();
                                    mbarrier_update(*block, address, 1, 0);
                                  }});
  });
}
