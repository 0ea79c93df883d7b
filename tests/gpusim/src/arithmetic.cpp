// Instructions that only touch registers. A row may hold junk above its type's width: readers truncate.
#include <algorithm>
#include <cmath>
#include <limits>

#include "machine.h"

namespace {

template <class T>
inline T get(u64 x) {
  if constexpr (std::is_same_v<T, float>)
    return bits<float>(u32(x));
  else if constexpr (std::is_same_v<T, double>)
    return bits<double>(x);
  else
    return T(x);
}
template <class T>
inline u64 put(T x) {
  if constexpr (std::is_same_v<T, float>)
    return bits<u32>(x);
  else if constexpr (std::is_same_v<T, double>)
    return bits<u64>(x);
  else
    return u64(x);
}

// d = f(a, b, c, e) on raw rows; missing operands repeat the first.
template <class F>
Exec lanewise(const Instr& i, F f) {
  auto row = [&](size_t n) {
    int found = i.args[n < i.args.size() ? n : 1].row;
    if (found < 0) fault("operand not simulated");
    return found;
  };
  return [f, d = row(0), a = row(1), b = row(2), c = row(3), e = row(4)](Warp& w, u32 lanes) {
    u64 *D = w.r[d], *A = w.r[a], *B = w.r[b], *C = w.r[c], *E = w.r[e];
    if (lanes == kAllLanes) {
#pragma GCC ivdep
#pragma GCC unroll 1
      for (int l = 0; l < 32; ++l) D[l] = f(A[l], B[l], C[l], E[l]);
    } else
      EACH_LANE(l, lanes) D[l] = f(A[l], B[l], C[l], E[l]);
    return Step::Next;
  };
}
#define RAW(...) lanewise(i, [=](u64 a, u64 b, u64 c, u64 e) -> u64 { __VA_ARGS__; })
#define TYPED(expr)                                   \
  lanewise(i, [=](u64 a_, u64 b_, u64 c_, u64) {      \
    T a = get<T>(a_), b = get<T>(b_), c = get<T>(c_); \
    return put(expr);                                 \
  })

template <class F>
Exec by_integer(const std::string& t, F f) {
  if (t == "s16") return f(s16());
  if (t == "s32") return f(s32());
  if (t == "s64") return f(s64());
  if (t == "u16" || t == "b16") return f(u16());
  if (t == "u32" || t == "b32") return f(u32());
  if (t == "u64" || t == "b64") return f(u64());
  return {};
}
bool is_float(const std::string& t) { return t[0] == 'f' || t[1] == 'f'; }

template <class T>
Exec integer(const Instr& i) {
  using Wide = std::conditional_t<sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                                  std::conditional_t<std::is_signed_v<T>, s64, u64>>;
  using U = std::make_unsigned_t<T>;
  constexpr u32 width = 8 * sizeof(T);
  const std::string& op = i.op;
  if (i.has("sat")) return {};
  if (i.has("cc") || op == "addc" || op == "subc" || op == "madc")  // the parser appends the carry flag as an operand
    return [args = i.args, verb = op[0], reads = op.size() == 4, writes = i.has("cc"), shift = i.has("hi") ? width : 0](
               Warp& w, u32 lanes) {
      EACH_LANE(l, lanes) {
        u64 a = w.r[args[1].row][l], b = w.r[args[2].row][l], &carry = w.r[args.back().row][l];
        if (verb == 'm') {
          a = (Wide(T(a)) * Wide(T(b))) >> shift;
          b = w.r[args[3].row][l];
        }
        __int128 added = __int128(U(b)) + (reads & carry), total = U(a) + (verb == 's' ? -added : added);
        w.r[args[0].row][l] = total;
        if (writes) carry = total >> width & 1;
      }
      return Step::Next;
    };
  if (op == "mul24" || op == "mad24") {
    u64 keep = op == "mad24" ? ~0ull : 0, shift = i.has("hi") ? 16 : 0;
    return RAW(return u64(Wide(T(a << 8) >> 8) * Wide(T(b << 8) >> 8) >> shift) + (c & keep));
  }
  if (op == "sad") return RAW(return c + (T(a) < T(b) ? b - a : a - b));
  if (op == "szext") {
    bool clamp = i.has("clamp");
    return RAW(u32 n = clamp ? std::min(u32(b), 32u) : b & 31; return n ? T(a << (32 - n)) >> (32 - n) : 0);
  }
  if (op == "mul" || op == "mad") {
    u64 keep = op == "mad" ? ~0ull : 0;
    if (i.has("lo")) return RAW(return a * b + (c & keep));
    u32 shift = i.has("hi") ? width : 0;
    return RAW(return u64((Wide(T(a)) * Wide(T(b))) >> shift) + (c & keep));
  }
  if (op == "add") return RAW(return a + b);
  if (op == "sub") return RAW(return a - b);
  if (op == "neg") return RAW(return -a);
  if (op == "div") return TYPED(b == 0 ? T(-1) : T(Wide(a) / Wide(b)));
  if (op == "rem") return TYPED(b == 0 ? T(-1) : T(Wide(a) % Wide(b)));
  if (op == "abs") return TYPED(T(a < 0 ? -a : a));
  T floor = i.has("relu") ? 0 : std::numeric_limits<T>::min();
  if (op == "min") return TYPED(std::max(floor, std::min(a, b)));
  if (op == "max") return TYPED(std::max(floor, std::max(a, b)));
  if (op == "shl") return RAW(return u32(b) >= width ? 0 : a << u32(b));
  if (op == "shr") return RAW(return u32(b) >= width ? u64(-s64(T(a) < 0)) : u64(T(a) >> u32(b)));
  if (op == "popc") return RAW(return __builtin_popcountll(U(a)));
  if (op == "clz") return RAW(return U(a) ? __builtin_clzll(U(a)) - (64 - width) : width);
  if (op == "brev") return RAW(u64 r = 0; for (u32 k = 0; k < width; ++k) r = r << 1 | (a >> k & 1); return r);
  if (op == "bfind") {
    bool as_shift = i.has("shiftamt");
    return RAW(U x = T(a) < 0 ? ~a : a; if (!x) return ~0u; u32 top = 63 - __builtin_clzll(x);
               return as_shift ? width - 1 - top : top);
  }
  if (op == "bfe")
    return RAW(u32 length = u8(c); if (!length) return 0; Wide x = Wide(T(a)) >> std::min<u32>(u8(b), width);
               u32 spare = 8 * sizeof(Wide) - std::min(length, width); return u64(Wide(x << spare) >> spare));
  return {};
}

template <class T>
T smallest(T a, T b) {
  return a != a ? b : b != b ? a : b < a || (b == a && std::signbit(b)) ? b : a;
}
template <class T>
T largest(T a, T b) {
  return a != a ? b : b != b ? a : b > a || (b == a && std::signbit(a)) ? b : a;
}
inline float flush(float x) { return std::fabs(x) < std::numeric_limits<float>::min() ? std::copysign(0.f, x) : x; }

// Hands `make` the scalar function behind a floating-point instruction.
template <class T, class Make>
Exec floating(const Instr& i, Make make) {
#define FN(expr) make([](T a, T b, T c) -> T { return expr; })
  const std::string& op = i.op;
  if (op == "add") return FN(a + b);
  if (op == "sub") return FN(a - b);
  if (op == "mul") return FN(a * b);
  if (op == "fma" || op == "mad") return FN(std::fma(a, b, c));
  if (op == "div") return FN(a / b);
  if (op == "neg") return FN(-a);
  if (op == "abs") return FN(std::fabs(a));
  if ((op == "min" || op == "max") && (i.has("xorsign") || i.has("abs") || (i.args.size() > 3 && i.has("NaN"))))
    return {};
  if (op == "min" && i.args.size() > 3) return FN(smallest(smallest(a, b), c));
  if (op == "max" && i.args.size() > 3) return FN(largest(largest(a, b), c));
  if (op == "min") return i.has("NaN") ? FN(a != a || b != b ? NAN : smallest(a, b)) : FN(smallest(a, b));
  if (op == "max") return i.has("NaN") ? FN(a != a || b != b ? NAN : largest(a, b)) : FN(largest(a, b));
  if (op == "rcp") return FN(1 / a);
  if (op == "sqrt") return FN(std::sqrt(a));
  if (op == "rsqrt") return FN(1 / std::sqrt(a));
  if (op == "ex2") return FN(std::exp2(a));
  if (op == "lg2") return FN(std::log2(a));
  if (op == "sin") return FN(std::sin(a));
  if (op == "cos") return FN(std::cos(a));
  if (op == "tanh") return FN(std::tanh(a));
  if (op == "copysign") return FN(std::copysign(b, a));
  return {};
}

float round_towards(double exact, int direction) {  // -1 down, 0 to zero, 1 up
  float x = float(exact);
  if (direction == 0) direction = exact < 0 ? 1 : -1;
  return (direction < 0 ? x > exact : x < exact) ? std::nextafter(x, direction * INFINITY) : x;
}
bool directed(const Instr& i) { return i.has("rm") || i.has("rz") || i.has("rp"); }
int direction(const Instr& i) { return i.has("rp") - i.has("rm"); }
float saturate(float x) { return x > 0 ? std::min(x, 1.f) : 0; }

Exec float_op(const Instr& i, const std::string& t) {
  if (t == "f64") {
    using T = double;
    return floating<T>(i, [&](auto f) { return TYPED(f(a, b, c)); });
  }
  bool sat = i.has("sat"), relu = i.has("relu"), ftz = i.has("ftz");
  using T = float;
  if (t == "f32x2")
    return sat || ftz || directed(i) ? Exec() : floating<T>(i, [&](auto f) {
      return RAW(return put(f(get<T>(a), get<T>(b), get<T>(c))) |
                        put(f(get<T>(a >> 32), get<T>(b >> 32), get<T>(c >> 32))) << 32);
    });
  if (t == "f32" && !sat && !directed(i))
    return floating<T>(i,
                       [&](auto f) { return ftz ? TYPED(flush(f(flush(a), flush(b), flush(c)))) : TYPED(f(a, b, c)); });
  double (*exact)(double, double, double) = nullptr;
  floating<double>(i, [&](auto f) {
    exact = f;
    return Exec();
  });
  if (!exact) return {};
  if (t == "f32") {
    int towards = direction(i);
    return sat ? TYPED(saturate(exact(a, b, c))) : TYPED(round_towards(exact(a, b, c), towards));
  }
  auto load = t[0] == 'b' ? from_bf16 : from_f16;
  auto store = t[0] == 'b' ? to_bf16 : to_f16;
  auto half = [=](u16 a, u16 b, u16 c) -> u64 {
    float x = exact(load(a), load(b), load(c));
    return store(sat ? saturate(x) : relu && x < 0 ? 0 : x);
  };
  return RAW(return half(a, b, c) | half(a >> 16, b >> 16, c >> 16) << 16);
}

u64 extend(u64 x, int bytes, bool is_signed) {
  int spare = 64 - 8 * bytes;
  return is_signed ? u64(s64(x << spare) >> spare) : x << spare >> spare;
}
using Reader = double (*)(u64);
Reader float_reader(const std::string& t) {
  if (t == "f64") return [](u64 x) { return get<double>(x); };
  if (t == "f32") return [](u64 x) -> double { return get<float>(x); };
  if (t == "f16") return [](u64 x) -> double { return from_f16(x); };
  if (t == "bf16") return [](u64 x) -> double { return from_bf16(x); };
  fault("type .%s not simulated here", t.c_str());
}

// The conversion to f16 or bf16 that an instruction's modifiers ask for.
auto narrowing(const Instr& i, bool bf16) {
  double high = i.has("sat")          ? 1
                : !i.has("satfinite") ? INFINITY
                : bf16                ? from_bf16(0x7F7F)
                                      : 65504,
         low = i.has("sat") || i.has("relu") ? 0 : -high;
  return [=, sat = i.has("sat"), nearest = !directed(i), towards = direction(i)](double x) -> u16 {
    x = sat && x != x ? 0 : std::clamp(x, low, high);
    u16 rounded = bf16 ? to_bf16(x) : to_f16(x);
    if (nearest) return rounded;
    double got = bf16 ? from_bf16(rounded) : from_f16(rounded);
    bool up = towards ? towards > 0 : x < 0;
    return !(up ? got < x : got > x) ? rounded : up == !(rounded >> 15) ? rounded + 1 : rounded - 1;
  };
}

Exec convert(const Instr& i) {
  auto types = i.types();
  if (types.size() != 2 || i.has("pack") || i.has("rs")) return {};
  std::string to = types[0], from = types[1];
  int to_bytes = type_bytes(to), from_bytes = type_bytes(from);
  bool to_signed = to[0] == 's', from_signed = from[0] == 's', sat = i.has("sat");
  bool limited = i.has("relu") || i.has("satfinite");
  if (to == "tf32") {
    u32 even = i.has("rn"), bias = i.has("rz") ? 0 : 0x1000 - even;
    return limited ? Exec()
                   : RAW(return std::isnan(get<float>(a)) ? 0x7FFFE000 : (a + bias + (a >> 13 & even)) & ~0x1FFFu);
  }
  if (to == "bf16x2" && i.has("rn") && !limited)
    return RAW(return u32(to_bf16(get<float>(a))) << 16 | to_bf16(get<float>(b)));
  auto narrow = narrowing(i, to[0] == 'b');
  if (to.ends_with("x2")) return RAW(return u32(narrow(get<float>(a))) << 16 | narrow(get<float>(b)));
  __int128 high = (__int128(1) << (8 * to_bytes - to_signed)) - 1, low = to_signed ? -high - 1 : 0;
  auto whole = [=](u64 a) {
    u64 x = extend(a, from_bytes, from_signed);
    return from_signed ? __int128(s64(x)) : __int128(x);
  };
  if (!is_float(to) && !is_float(from))
    return sat ? RAW(return u64(std::clamp(whole(a), low, high)))
               : RAW(return extend(extend(a, from_bytes, from_signed), to_bytes, to_signed));
  Reader read = is_float(from) ? float_reader(from) : nullptr;
  int to_integer = i.has("rni") ? 1 : i.has("rzi") ? 2 : i.has("rmi") ? 3 : i.has("rpi") ? 4 : 0;
  auto value = [=](u64 a) {
    double x = read ? read(a) : double(whole(a));
    return to_integer == 0   ? x
           : to_integer == 1 ? std::nearbyint(x)
           : to_integer == 2 ? std::trunc(x)
           : to_integer == 3 ? std::floor(x)
                             : std::ceil(x);
  };
  u64 from_nan = from_bytes == 8 || to_bytes == 8 ? 1ull << (8 * to_bytes - 1) : 0;
  if (!is_float(to))
    return RAW(double x = value(a);
               return x != x ? from_nan : u64(std::clamp(__int128(std::clamp(x, -1e30, 1e30)), low, high)));
  if (to == "f64") return RAW(return put(value(a)));
  int towards = direction(i);
  if (to == "f32")
    return directed(i) ? RAW(return put(round_towards(value(a), towards)))
                       : RAW(float x = value(a); return put(sat ? saturate(x) : x));
  return RAW(return narrow(value(a)));
}

// setp and set. An outcome is 0 less, 1 equal, 2 greater, 3 unordered; `accept` has a bit for each.
Exec compare(const Instr& i, bool second = false) {
  static const std::map<std::string, u32> outcomes = {
      {"eq", 2}, {"ne", 5},   {"lt", 1},   {"le", 3},  {"gt", 4},   {"ge", 6},   {"lo", 1},   {"ls", 3},  {"hi", 4},
      {"hs", 6}, {"equ", 10}, {"neu", 13}, {"ltu", 9}, {"leu", 11}, {"gtu", 12}, {"geu", 14}, {"num", 7}, {"nan", 8}};
  u64 accept = outcomes.at(i.mods[0]);
  std::string t = i.types().back();
  u32 table = i.has("and") ? 8 : i.has("or") ? 14 : i.has("xor") ? 6 : 12;  // indexed by 2 * test + c
  u64 flip = i.args.size() > 3 && i.args[3].negated, truth = 1;
  if (i.op == "set") {
    std::string to = i.types()[0];
    truth = !is_float(to) ? ~0ull : to == "f32" ? put(1.f) : to[0] == 'f' ? to_f16(1) : to_bf16(1);
  }
  bool paired = t.ends_with("x2");
  if (i.args[0].second >= 0) {  // p|q: q is the upper half's result, or the opposite test's
    Instr p = i, q = i;
    p.args[0] = {i.args[0].row};
    q.args[0] = {i.args[0].second};
    if (i.args.size() > 3 && i.args[3].row == i.args[0].row) return {};
    return [first = compare(p), then = compare(q, true)](Warp& w, u32 lanes) {
      first(w, lanes);
      return then(w, lanes);
    };
  }
  if (second && !paired) accept ^= 15;
  auto finish = [=](auto a, auto b, u64 c) {
    u64 test = accept >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1;
    return (table >> (2 * test + ((c ^ flip) & 1)) & 1) * truth;
  };
  if (t == "f32") return RAW(return finish(get<float>(a), get<float>(b), c));
  if (paired) {
    Reader read = float_reader(t.substr(0, t.size() - 2));
    return RAW(return (u16(finish(read(a), read(b), c)) | finish(read(a >> 16), read(b >> 16), c) << 16) >>
                      16 * second);
  }
  if (is_float(t)) {
    Reader read = float_reader(t);
    return RAW(return finish(read(a), read(b), c));
  }
  return by_integer(t, [&](auto tag) {
    using T = decltype(tag);
    return RAW(return finish(T(a), T(b), c));
  });
}

Exec move(const Instr& i) {
  const Operand &to = i.args[0], &from = i.args[1];
  if (from.name.starts_with("%"))  // a clock: it ticks once an instruction
    return [d = to.row, shift = from.name.ends_with("_hi") ? 32 : 0](Warp& w, u32 lanes) {
      EACH_LANE(l, lanes) w.r[d][l] = counters.instructions >> shift;
      return Step::Next;
    };
  if (to.rows.size() < 2 && from.rows.size() < 2) return RAW(return a);
  bool pack = from.rows.size() > 1;
  std::vector<int> parts = pack ? from.rows : to.rows;
  int whole = pack ? to.row : from.row, width = 8 * type_bytes(i.types().at(0)) / parts.size();
  if (whole < 0) return {};
  return [=](Warp& w, u32 lanes) {
    u64 part_mask = (1ull << width) - 1;
    EACH_LANE(l, lanes) {
      u64 x = pack ? 0 : w.r[whole][l];
      for (size_t k = 0; k < parts.size(); ++k)
        if (pack)
          x |= (w.r[parts[k]][l] & part_mask) << k * width;
        else
          w.r[parts[k]][l] = x >> k * width & part_mask;
      if (pack) w.r[whole][l] = x;
    }
    return Step::Next;
  };
}

}  // namespace

Exec decode_arithmetic(Instr& i) {
  const std::string& op = i.op;
  auto types = i.types();
  if (op == "isspacep") {
    u64 window = i.has("global") ? 0 : i.has("local") ? kLocalWindow : kSharedWindow;
    if (i.has("const") || i.has("param")) return {};
    return [window, own = i.has("shared") || i.has("shared::cta"), d = i.args[0].row, a = i.args[1].row](Warp& w,
                                                                                                         u32 lanes) {
      EACH_LANE(l, lanes)
        w.r[d][l] = w.r[a][l] >> 56 == window >> 56 && (!own || u32(w.r[a][l]) >> 24 == w.block->rank);
      return Step::Next;
    };
  }
  if (types.empty() || i.args.size() < 2) return {};
  const std::string& t = types.back();
  if (op == "mov") return move(i);
  if (op == "cvt") return convert(i);
  if (op == "setp" || op == "set") return compare(i);
  if (op == "cvta" && i.has("param") && !i.has("to"))  // the address may have been cut to 32 bits
    return [d = i.args[0].row, a = i.args[1].row, offset = i.args[1].offset](Warp& w, u32 lanes) {
      u64 base = u64(w.block->kernel->param_space);
      EACH_LANE(l, lanes) w.r[d][l] = base + u32(w.r[a][l] + offset - base);
      return Step::Next;
    };
  if (op == "cvta") {
    u64 window = i.has("shared") || i.has("shared::cta") || i.has("shared::cluster") ? kSharedWindow
                 : i.has("local")                                                    ? kLocalWindow
                                                                                     : 0;
    s64 offset = i.args[1].offset;
    return !window ? RAW(return a + offset) : i.has("to") ? RAW(return u32(a)) : RAW(return window + u32(a + offset));
  }
  if (op == "getctarank") return RAW(return u32(a) >> 24);
  if (op == "fns")
    return RAW(
        s32 n = c; if (!n) return a >> (b & 31) & 1 ? b : ~0u;
        for (u32 at = b, left = std::abs(n); at < 32; at += n < 0 ? -1 : 1) if (a >> at & 1 && !--left) return at;
        return ~0u);
  if (op == "dp4a") {
    bool signed_a = types[0] == "s32", signed_b = t == "s32";
    return RAW(for (int k = 0; k < 32; k += 8) c += extend(a >> k, 1, signed_a) * extend(b >> k, 1, signed_b);
               return c);
  }
  if (op == "selp") {
    u64 flip = i.args[3].negated;
    return RAW(return (c ^ flip) & 1 ? a : b);
  }
  u64 flip_a = -u64(i.args[1].negated), flip_b = -u64(i.args.size() > 2 && i.args[2].negated);
  if (op == "and") return RAW(return (a ^ flip_a) & (b ^ flip_b));
  if (op == "or") return RAW(return (a ^ flip_a) | (b ^ flip_b));
  if (op == "xor") return RAW(return a ^ flip_a ^ b ^ flip_b);
  if (op == "not") return RAW(return ~a);
  if (op == "lop3" && i.args[0].second < 0)
    return RAW(u64 r = 0;
               for (int k = 0; k < 8; ++k) if (e >> k & 1) r |= (k & 4 ? a : ~a) & (k & 2 ? b : ~b) & (k & 1 ? c : ~c);
               return r);
  if (op == "prmt" && i.mods.size() == 1)
    return RAW(
        u64 pool = b << 32 | u32(a), r = 0; for (int k = 0; k < 4; ++k) {
          u32 pick = c >> 4 * k & 15;
          u8 byte = pool >> 8 * (pick & 7);
          r |= u64(pick & 8 ? u8(s8(byte) >> 7) : byte) << 8 * k;
        } return r);
  if (op == "shf") {
    bool left = i.has("l"), clamp = i.has("clamp");
    return RAW(u32 n = clamp ? std::min(u32(c), 32u) : c & 31; u64 x = b << 32 | u32(a);
               return left ? x << n >> 32 : x >> n);
  }
  if (op == "bfi")
    return RAW(if (u8(c) > 63) return b; u64 field = (u8(e) > 63 ? ~0ull : (1ull << u8(e)) - 1) << u8(c);
               return (b & ~field) | (a << u8(c) & field));
  if (op == "bmsk") {
    bool clamp = i.has("clamp");
    return RAW(u32 at = clamp ? std::min(u32(a), 32u) : a & 31, n = clamp ? std::min(u32(b), 32u) : b & 31;
               return ((1ull << n) - 1) << at);
  }
  if (op == "testp") {
    Reader read = float_reader(t);
    if (i.has("finite")) return RAW(return std::isfinite(read(a)));
    if (i.has("infinite")) return RAW(return std::isinf(read(a)));
    if (i.has("notanumber")) return RAW(return std::isnan(read(a)));
    return {};
  }
  if (is_float(t)) return types.size() == 1 ? float_op(i, t) : Exec();
  return by_integer(t, [&](auto tag) { return integer<decltype(tag)>(i); });
}
