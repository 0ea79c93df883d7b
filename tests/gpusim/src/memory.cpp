// Device memory with exact bounds, and the loads, stores and atomics that reach it.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>

#include "machine.h"

constexpr size_t kRedZone = 4096, kMapAbove = 64 << 20;  // large buffers are mapped lazily and left unpoisoned

void* Device::allocate(size_t bytes) {
  void* memory = nullptr;
  if (bytes > kMapAbove) {
    if (bytes > (80ull << 30)) return nullptr;
    memory =
        mmap(nullptr, bytes + kRedZone, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
  } else {
    if (posix_memalign(&memory, 512, bytes + kRedZone)) return nullptr;
    memset(memory, kPoison, bytes);
  }
  allocations[u64(memory)] = bytes;
  return memory;
}

void Device::release(void* pointer) {
  auto found = allocations.find(u64(pointer));
  if (found == allocations.end()) return;
  if (found->second > kMapAbove)
    munmap(pointer, found->second + kRedZone);
  else
    free(pointer);
  homes.erase(found->first);
  allocations.erase(found);
  hit_begin = hit_end = 0;
}

void Device::find(u64 address, size_t bytes) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) fault("out of bounds: global address 0x%lx is in no allocation", address);
  auto [begin, size] = *std::prev(after);
  if (address - begin > size || bytes > size - (address - begin))
    fault("out of bounds: %zu bytes at offset %lu of the nearest global allocation, which has %zu", bytes,
          address - begin, size);
  if (count > 1 && running >= 0)
    if (auto home = homes.find(begin); home != homes.end() && home->second != running)
      fault("a kernel on device %d touches memory of device %d", running, home->second);
  hit_begin = begin;
  hit_end = begin + size;
}

Block& Block::owner(u32 address) {
  if (address >> 24 >= cluster->blocks.size()) fault("out of bounds: shared address 0x%x", address);
  Block& block = *cluster->blocks[address >> 24];
  if (!block.live_warps) fault("race: block %u of the cluster has exited, and its shared memory is gone", block.rank);
  return block;
}

u8* Block::write(u32 address, u32 bytes, bool plain_store) {
  u8* memory = read(address, bytes);
  address &= 0xFFFFFF;
  for (u32 chunk = address / 16; chunk <= (address + bytes - 1) / 16; ++chunk) {
    if (async_readers[chunk])
      fault("race: shared offset %u is overwritten while a wgmma or bulk store that nobody waited for reads it",
            address - kSharedStart);
    written_at[chunk] = plain_store ? fence_epoch : 0;
  }
  return memory;
}

u8* Block::begin_async_read(u32 address, u32 bytes, u32 epoch) {
  u8* memory = read(address, bytes);
  address &= 0xFFFFFF;
  for (u32 chunk = address / 16; chunk <= (address + bytes - 1) / 16; ++chunk) {
    if (written_at[chunk] >= epoch)
      fault("race: shared offset %u was stored to, then read by wgmma or a bulk store with no %s between",
            address - kSharedStart, written_at[chunk] == fence_epoch ? "fence.proxy.async" : "barrier");
    ++async_readers[chunk];
  }
  return memory;
}

void Block::end_async_read(u32 address, u32 bytes) {
  address &= 0xFFFFFF;
  for (u32 chunk = address / 16; chunk <= (address + bytes - 1) / 16; ++chunk) --async_readers[chunk];
}

// Extra passes through the 32 banks, beyond the one that each 128 bytes need.
void count_bank_conflicts(const u32* addresses, u32 lanes, u32 bytes) {
  u32 per_pass = bytes <= 4 ? 32 : 128 / bytes;
  for (u32 first = 0; first < 32; first += per_pass) {
    u32 banks = 0, repeated = 0;
    EACH_LANE(l, lanes & u32((1ull << per_pass) - 1) << first) {
      u32 bank = 1u << addresses[l] / 4 % 32;
      repeated |= banks & bank;
      banks |= bank;
    }
    if (!repeated) continue;
    u32 words[32][32], depth[32] = {}, worst = 1;
    for (u32 l = first; l < first + per_pass; ++l) {
      if (!(lanes >> l & 1)) continue;
      u32 word = addresses[l] / 4, bank = word % 32;
      if (std::find(words[bank], words[bank] + depth[bank], word) == words[bank] + depth[bank])
        words[bank][depth[bank]++] = word;
      worst = std::max(worst, depth[bank]);
    }
    counters.bank_conflicts += worst - 1;
  }
}

u64 combine(const std::string& op, const std::string& t, u64 a, u64 b) {
  auto pick = [&](auto x, auto y) { return op == "add" ? x + y : op == "min" ? std::min(x, y) : std::max(x, y); };
  if (op == "exch") return b;
  if (op == "and") return a & b;
  if (op == "or") return a | b;
  if (op == "xor") return a ^ b;
  if (op == "inc") return u32(a) >= u32(b) ? 0 : a + 1;
  if (op == "dec") return u32(a) == 0 || u32(a) > u32(b) ? b : a - 1;
  if (t == "f32") return bits<u32>(pick(bits<float>(a), bits<float>(b)));
  if (t == "f64") return bits<u64>(pick(bits<double>(a), bits<double>(b)));
  if (t == "f16") return to_f16(pick(from_f16(a), from_f16(b)));
  if (t == "bf16") return to_bf16(pick(from_bf16(a), from_bf16(b)));
  if (t == "f16x2" || t == "bf16x2") {
    std::string half = t.substr(0, t.size() - 2);
    return combine(op, half, u16(a), u16(b)) | combine(op, half, u16(a >> 16), u16(b >> 16)) << 16;
  }
  return t == "s32"   ? u64(pick(s32(a), s32(b)))
         : t == "s64" ? u64(pick(s64(a), s64(b)))
         : t == "u32" ? pick(u32(a), u32(b))
                      : pick(a, b);
}

namespace {

struct Access {
  enum { Generic, Global, Shared, ClusterShared, Local, Constant } space;
  int base;
  s64 offset;
  u32 element, bytes;

  Access(const Instr& i, const Operand& address, size_t count) : base(address.row), offset(address.offset) {
    space = i.has("global")                                             ? Global
            : i.has("shared") || i.has("shared::cta")                   ? Shared
            : i.has("shared::cluster")                                  ? ClusterShared
            : i.has("local") || address.local_param                     ? Local
            : i.has("param") || i.has("param::entry") || i.has("const") ? Constant
                                                                        : Generic;
    element = type_bytes(i.types().at(0));
    bytes = element * count;
    if (base < 0) fault("address not simulated");
  }

  u8* at(Warp& w, u32 lane, bool writes) const {
    u64 address = w.r[base][lane] + offset;
    if (address & (bytes - 1)) fault("misaligned: %u bytes at address 0x%lx (lane %u)", bytes, address, lane);
    if (space == Shared || space == ClusterShared || (space == Generic && address >> 32 == kSharedWindow >> 32)) {
      Block& block = space == Shared ? *w.block : w.block->owner(address);
      return writes ? block.write(address, bytes, true) : block.read(address, bytes);
    }
    if (space == Local || (space == Generic && address >> 32 == kLocalWindow >> 32)) {
      size_t frame = w.local.size() / 32;
      if (u32(address) + size_t(bytes) > frame) fault("out of bounds: local offset %u of %zu", u32(address), frame);
      ++counters.local_accesses;
      return &w.local[lane * frame + u32(address)];
    }
    if (space != Constant) (writes ? counters.bytes_written : counters.bytes_read) += bytes;
    return device().global(address, bytes);
  }

  void count_conflicts(Warp& w, u32 lanes) const {
    if (space != Shared) return;
    u32 addresses[32];
    for (int l = 0; l < 32; ++l) addresses[l] = w.r[base][l] + offset;
    count_bank_conflicts(addresses, lanes, bytes);
  }
};

inline u64 load(const u8* from, u32 bytes) {
  return bytes == 4 ? *(const u32*)from : bytes == 2 ? *(const u16*)from : bytes == 8 ? *(const u64*)from : *from;
}
inline void store(u8* to, u32 bytes, u64 x) {
  if (bytes == 4)
    *(u32*)to = x;
  else if (bytes == 2)
    *(u16*)to = x;
  else if (bytes == 8)
    *(u64*)to = x;
  else
    *to = x;
}

Exec atomic(const Instr& i) {
  bool returns = i.op == "atom";
  std::string op, type = i.types().at(0);
  for (auto name : {"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"})
    if (i.has(name)) op = name;
  auto values = rows_of(i.args[1 + returns]), results = returns ? rows_of(i.args[0]) : std::vector<int>();
  int replacement = op == "cas" ? i.args[3].row : -1;
  bool adds_floats = op == "add" && type == "f32";  // the usual case, which combine() would slow down
  return [=, access = Access(i, i.args[returns], values.size())](Warp& w, u32 lanes) {
    EACH_LANE(l, lanes) {
      u8* memory = access.at(w, l, true);
      for (size_t k = 0; k < values.size(); ++k, memory += access.element) {
        u64 old = load(memory, access.element), value = w.r[values[k]][l];
        bool matches = (old ^ value) << (64 - 8 * access.element) == 0;
        store(memory, access.element,
              adds_floats       ? bits<u32>(bits<float>(old) + bits<float>(value))
              : replacement < 0 ? combine(op, type, old, value)
              : matches         ? w.r[replacement][l]
                                : old);
        device().progress += load(memory, access.element) != old;
        if (returns) w.r[results[k]][l] = old;
      }
    }
    return type[0] == 'f' || type[1] == 'f' ? Step::Next : Step::Yield;
  };
}

std::string format_printf(Warp& w, u32 lane, const char* format, u64 arguments) {
  const u8* next = arguments ? &w.local[lane * (w.local.size() / 32) + u32(arguments)] : nullptr;
  std::string out;
  for (size_t used = 0; *format;) {
    if (*format != '%' || format[1] == '%') {
      out += *format;
      format += *format == '%' ? 2 : 1;
      continue;
    }
    std::string spec(format, strcspn(format, "diouxXcfFeEgGaAps") + 1);
    format += spec.size();
    bool real = strchr("fFeEgGaA", spec.back());
    u32 bytes = real || spec.find_first_of("lzps") != std::string::npos ? 8 : 4;
    used = (used + bytes - 1) / bytes * bytes + bytes;
    u64 value = load(next + used - bytes, bytes);
    if (spec.back() == 's')
      for (u64 at = value; *device().global(at, 1);) ++at;
    char text[512];
    if (real)
      snprintf(text, sizeof text, spec.c_str(), bits<double>(value));
    else
      snprintf(text, sizeof text, spec.c_str(), value);
    out += text;
  }
  return out;
}

Exec call(const Instr& i) {
  size_t callee = i.args[0].name.empty();
  std::string name = i.args[callee].name;
  if (name != "vprintf" && name != "__assertfail") fault("call to %s not simulated: inline it", name.c_str());
  return [name, params = i.args[callee + 1].rows](Warp& w, u32 lanes) {
    EACH_LANE(l, lanes) {
      auto param = [&](int n, u32 bytes) {
        return load(&w.local[l * (w.local.size() / 32) + w.r[params[n]][l]], bytes);
      };
      if (name == "__assertfail")
        fault("device assertion failed at %s:%lu: %s", (char*)param(1, 8), param(2, 4), (char*)param(0, 8));
      fputs(format_printf(w, l, (char*)param(0, 8), param(1, 8)).c_str(), stdout);
    }
    fflush(stdout);
    return Step::Next;
  };
}

}  // namespace

Exec decode_memory(Instr& i) {
  if (i.op == "ld" || i.op == "ldu") {
    auto rows = rows_of(i.args[0]);
    Access access(i, i.args[1], rows.size());
    int spare = i.types()[0][0] == 's' ? 64 - 8 * access.element : 0;
    Step step = i.has("volatile") || i.has("acquire") || i.has("relaxed") ? Step::Yield : Step::Next;
    return [=](Warp& w, u32 lanes) {
      access.count_conflicts(w, lanes);
      EACH_LANE(l, lanes) {
        const u8* from = access.at(w, l, false);
        for (size_t k = 0; k < rows.size(); ++k)
          w.r[rows[k]][l] = s64(load(from + k * access.element, access.element) << spare) >> spare;
      }
      return step;
    };
  }
  if (i.op == "st" && !i.has("async") && !i.has("bulk")) {
    auto rows = rows_of(i.args[1]);
    return [rows, access = Access(i, i.args[0], rows.size())](Warp& w, u32 lanes) {
      access.count_conflicts(w, lanes);
      EACH_LANE(l, lanes) {
        u8* to = access.at(w, l, true);
        for (size_t k = 0; k < rows.size(); ++k) store(to + k * access.element, access.element, w.r[rows[k]][l]);
      }
      ++device().progress;
      return Step::Next;
    };
  }
  if ((i.op == "atom" || i.op == "red") && !i.has("async")) return atomic(i);
  if (i.op == "call") return call(i);
  if (i.op == "mapa")
    return [d = i.args[0].row, a = i.args[1].row, rank = i.args[2].row](Warp& w, u32 lanes) {
      EACH_LANE(l, lanes) w.r[d][l] = (w.r[a][l] & ~0xFF000000ull) | u32(w.r[rank][l]) << 24;
      return Step::Next;
    };
  return {};
}
