// cp.async and the bulk copy engine (TMA). A destination holds NaN from issue until the copy lands,
// and a copy lands as late as the program allows, so a missing wait shows as a wrong result.
#include <algorithm>

#include "machine.h"

const char* tensor_map_type(int cuda_data_type) {
  static const char* names[] = {"u8",  "u16", "u32",  "s32", "u64", "s64", "f16",
                                "f32", "f64", "bf16", "f32", "f32", "f32"};
  if (cuda_data_type < 0 || cuda_data_type > 12) fault("tensor map data type %d not simulated", cuda_data_type);
  return names[cuda_data_type];
}

void Groups::finish_before(u64 number, u32 lanes) {
  for (Work& work : pending)
    if (work.number < number && work.lanes & lanes) {
      work.finish(work.lanes & lanes);
      work.lanes &= ~lanes;
      ++device().progress;
    }
  std::erase_if(pending, [](const Work& work) { return !work.lanes; });
}

void Groups::wait(size_t leave, u32 lanes) {
  u32 later[32] = {};  // of each lane, the groups after this one
  for (auto group = committed.rbegin(); group != committed.rend(); ++group) {
    u32 due = 0;
    EACH_LANE(l, group->lanes & lanes) due |= u32(later[l]++ >= leave) << l;
    if (due) finish_before(group->issued, due);
    group->lanes &= ~due;
  }
  std::erase_if(committed, [](const Commit& group) { return !group.lanes; });
}

namespace {

void require_aligned(u64 address, u32 to, const char* what) {
  if (address & (to - 1)) fault("misaligned: %s 0x%lx is not a multiple of %u", what, address, to);
}

// Nearly every piece has 16 bytes, which need no call.
void copy_bytes(u8* to, const u8* from, u32 bytes) { bytes == 16 ? memcpy(to, from, 16) : memcpy(to, from, bytes); }
void poison(u8* to, u32 bytes) { bytes == 16 ? memset(to, kPoison, 16) : memset(to, kPoison, bytes); }

Exec small_copy(const Instr& i) {
  bool sized = i.args.size() - i.has("L2::cache_hint") > 3;
  return [sized, args = i.args](Warp& w, u32 lanes) {
    u32 bytes = w.r[args[2].row][0];
    std::array<u8*, 32> memory;
    std::array<u8[16], 32> data{};
    EACH_LANE(l, lanes) {
      u32 to = address_of(w, l, args[0]), valid = sized ? w.r[args[3].row][l] : bytes;
      if (sized && args[3].predicate) valid = (valid ^ args[3].negated) & 1 ? 0 : bytes;  // ignore-src
      u64 from = address_of(w, l, args[1]);
      if (valid > bytes) fault("cp.async source size %u exceeds %u", valid, bytes);
      require_aligned(to, bytes, "cp.async destination");
      if (valid) {
        require_aligned(from, bytes, "cp.async source");
        copy_bytes(data[l], device().global(from, valid), valid);
      }
      counters.bytes_read += valid;
      poison(memory[l] = w.block->write(to, bytes, false), bytes);
    }
    w.copies.add(lanes, [=](u32 due) {
      EACH_LANE(l, due) copy_bytes(memory[l], data[l], bytes);
    });
    ++device().progress;
    return Step::Next;
  };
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
  for (auto& p : pieces) poison(block.write(p.shared, p.bytes, false), p.bytes);
  block.in_flight.push_back({barrier & 0xFFFFFF, true, [=, &block] {
                               int total = 0;
                               for (auto& p : pieces) {
                                 u8* to = block.write(p.shared, p.bytes, false);
                                 if (p.global)
                                   copy_bytes(to, p.global, p.bytes);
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
  w.bulk_stores.add(1u << lane, [=, &block](u32) {
    bool adds_floats = reduction == "add" && type == "f32";  // the usual case, which combine() would slow down
    u32 element = type_bytes(type);
    for (auto& p : pieces) {
      block.end_async_read(p.shared, p.bytes);
      const u8* from = block.read(p.shared, p.bytes);
      if (!p.global) continue;
      if (reduction.empty()) {
        copy_bytes(p.global, from, p.bytes);
        continue;
      }
      if (adds_floats) {
        for (u32 k = 0; k < p.bytes / 4; ++k) ((float*)p.global)[k] += ((const float*)from)[k];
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
  auto on_groups = [groups](auto f) {
    return [=](Warp& w, u32 lanes) {
      f(w.*groups, w, lanes);
      ++device().progress;
      return Step::Next;
    };
  };
  if (i.has("commit_group")) return on_groups([](Groups& own, Warp&, u32 lanes) { own.commit(lanes); });
  if (i.has("wait_group"))
    return on_groups([n = i.args[0].row](Groups& own, Warp& w, u32 lanes) { own.wait(w.r[n][0], lanes); });
  if (i.has("wait_all")) return on_groups([](Groups& own, Warp&, u32 lanes) { own.wait_all(lanes); });
  if (i.has("bulk")) return bulk_copy(i);
  if (!i.has("mbarrier")) return small_copy(i);
  // The copies so far land at the mbarrier or at a wait_group, whichever is first.
  return per_lane([counts = i.has("noinc"), barrier = i.args[0]](Warp& w, u32 l) {
    u32 address = address_of(w, l, barrier);
    if (!counts) mbarrier_update(*w.block, address, -1, 0);
    w.block->in_flight.push_back({address & 0xFFFFFF, false, [=, &w, issued = w.copies.issued] {
                                    w.copies.finish_before(issued, 1u << l);
                                    mbarrier_update(*w.block, address, 1, 0);
                                  }});
  });
}
