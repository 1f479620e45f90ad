"""Runs kernels for AMX, VNNI and `vdpbf16ps` on any x86 machine, as plain LLVM IR functions.

The results have the processor's bits. It traps, as the processor does, on a tile that is not
configured, on shapes that do not fit, and on one tile given as two operands.
"""

import re
from dataclasses import replace

from weftgrad.backends.cpu import amx, backend
from weftgrad.backends.cpu.codegen import compile_object
from weftgrad.backends.cpu.processor import BASELINES, Processor, host

_WIDE = BASELINES["avx512"]
_NARROW = _WIDE.features | {"avx512vnni", "avx512bf16"}
PROCESSORS = {
    "sapphire_rapids": replace(_WIDE, features=_NARROW | {"amx-tile", "amx-int8", "amx-bf16"}),
    "zen4": replace(_WIDE, name="znver4", features=_NARROW),
}

# A kernel's tile state is on its stack: eight tiles of 1,024 bytes, and then the configuration.
_STATE = """
  %soft = alloca [8256 x i8], align 64
  call void @soft.tilerelease(ptr %soft)"""

_TILES = """
define internal void @require(i1 %holds) {
  br i1 %holds, label %fine, label %fault
fine:
  ret void
fault:
  call void @llvm.trap()
  unreachable
}
define internal i64 @setting(ptr %state, i8 %tile, i64 %first, i64 %spacing) {
  %number = zext i8 %tile to i64
  %skip = mul i64 %number, %spacing
  %table = getelementptr i8, ptr %state, i64 %first
  %at = getelementptr i8, ptr %table, i64 %skip
  %byte = load i8, ptr %at
  %is.set = icmp ne i8 %byte, 0
  call void @require(i1 %is.set)
  %value = zext i8 %byte to i64
  ret i64 %value
}
define internal i64 @rows(ptr %state, i8 %tile) {
  %rows = call i64 @setting(ptr %state, i8 %tile, i64 8240, i64 1)
  ret i64 %rows
}
define internal i64 @bytes(ptr %state, i8 %tile) {
  %bytes = call i64 @setting(ptr %state, i8 %tile, i64 8208, i64 2)
  ret i64 %bytes
}
define internal void @soft.tilerelease(ptr %state) {
  call void @llvm.memset(ptr %state, i8 0, i64 8256, i1 false)
  ret void
}
define internal void @soft.ldtilecfg(ptr %state, ptr %config) {
  call void @soft.tilerelease(ptr %state)
  %to = getelementptr i8, ptr %state, i64 8192
  call void @llvm.memcpy(ptr %to, ptr %config, i64 64, i1 false)
  ret void
}
define internal void @soft.tilezero(ptr %state, i8 %tile) {
  call i64 @rows(ptr %state, i8 %tile)
  %at = getelementptr [1024 x i8], ptr %state, i8 %tile
  call void @llvm.memset(ptr %at, i8 0, i64 1024, i1 false)
  ret void
}
"""

_MOVE = """
define internal void @soft.NAME(ptr %state, i8 %tile, ptr %base, i64 %stride) {
entry:
  %rows = call i64 @rows(ptr %state, i8 %tile)
  %bytes = call i64 @bytes(ptr %state, i8 %tile)
  br label %row
row:
  %m = phi i64 [0, %entry], [%m.next, %row]
  %offset = mul i64 %m, %stride
  %memory = getelementptr i8, ptr %base, i64 %offset
  %register = getelementptr [16 x [64 x i8]], ptr %state, i8 %tile, i64 %m
  call void @llvm.memcpy(DIRECTION, i64 %bytes, i1 false)
  %m.next = add i64 %m, 1
  %more = icmp ult i64 %m.next, %rows
  br i1 %more, label %row, label %exit
exit:
  ret void
}
"""

# WORDS is sixteen 32-bit lanes. STEP updates %even and %odd from %x and %y; FINISH makes %sum.
_PRODUCT = """
define internal void @soft.NAME(ptr %state, i8 %c, i8 %a, i8 %b) {
entry:
  %rows = call i64 @rows(ptr %state, i8 %c)
  %width = call i64 @bytes(ptr %state, i8 %c)
  %a.rows = call i64 @rows(ptr %state, i8 %a)
  %a.width = call i64 @bytes(ptr %state, i8 %a)
  %depth = call i64 @rows(ptr %state, i8 %b)
  %b.width = call i64 @bytes(ptr %state, i8 %b)
  %depth.bytes = mul i64 %depth, 4
  %same.m = icmp eq i64 %rows, %a.rows
  %same.n = icmp eq i64 %width, %b.width
  %same.k = icmp eq i64 %depth.bytes, %a.width
  call void @require(i1 %same.m)
  call void @require(i1 %same.n)
  call void @require(i1 %same.k)
  %not.ca = icmp ne i8 %c, %a
  %not.cb = icmp ne i8 %c, %b
  %not.ab = icmp ne i8 %a, %b
  call void @require(i1 %not.ca)
  call void @require(i1 %not.cb)
  call void @require(i1 %not.ab)
  br label %row
row:
  %m = phi i64 [0, %entry], [%m.next, %finish]
  br label %step
step:
  %k = phi i64 [0, %row], [%k.next, %step]
  %even = phi WORDS [zeroinitializer, %row], [%even.next, %step]
  %odd = phi WORDS [zeroinitializer, %row], [%odd.next, %step]
  %a.at = getelementptr [16 x [16 x i32]], ptr %state, i8 %a, i64 %m, i64 %k
  %b.at = getelementptr [16 x WORDS], ptr %state, i8 %b, i64 %k
  %group = load <1 x i32>, ptr %a.at
  %x = shufflevector <1 x i32> %group, <1 x i32> poison, WORDS zeroinitializer
  %y = load WORDS, ptr %b.at
  STEP
  %k.next = add i64 %k, 1
  %deeper = icmp ult i64 %k.next, %depth
  br i1 %deeper, label %step, label %finish
finish:
  %c.at = getelementptr [16 x WORDS], ptr %state, i8 %c, i64 %m
  %old = load WORDS, ptr %c.at
  FINISH
  store WORDS %sum, ptr %c.at
  %m.next = add i64 %m, 1
  %more = icmp ult i64 %m.next, %rows
  br i1 %more, label %row, label %exit
exit:
  ret void
}
"""
_FLOAT_STEP = """%even.next = call WORDS @fma.even(WORDS %x, WORDS %y, WORDS %even)
  %odd.next = call WORDS @fma.odd(WORDS %x, WORDS %y, WORDS %odd)"""
_FLOAT_FINISH = """%both = call WORDS @fma(WORDS %even.next, WORDS ONE, WORDS %odd.next)
  %sum = call WORDS @fma(WORDS %old, WORDS ONE, WORDS %both)"""
_BYTE_STEP = """%even.next = call WORDS @dot.SIGNS(WORDS %even, WORDS %x, WORDS %y)
  %odd.next = add WORDS %odd, zeroinitializer"""
_BYTE_FINISH = "%sum = add WORDS %old, %even.next"

# `fma` flushes subnormals, and the first NaN among its operands wins.
_FLOATS = """
define internal WORDS @flush(WORDS %x) {
  %exponent = and WORDS %x, splat (i32 u0x7F800000)
  %is.tiny = icmp eq WORDS %exponent, zeroinitializer
  %zero = and WORDS %x, splat (i32 u0x80000000)
  %y = select FLAGS %is.tiny, WORDS %zero, WORDS %x
  ret WORDS %y
}
define internal DOUBLES @value(WORDS %x) {
  %flushed = call WORDS @flush(WORDS %x)
  %single = bitcast WORDS %flushed to FLOATS
  %double = fpext FLOATS %single to DOUBLES
  ret DOUBLES %double
}
define internal WORDS @nan.or(WORDS %x, WORDS %other) {
  %size = and WORDS %x, splat (i32 u0x7FFFFFFF)
  %is.nan = icmp sgt WORDS %size, splat (i32 u0x7F800000)
  %quiet = or WORDS %x, splat (i32 u0x400000)
  %y = select FLAGS %is.nan, WORDS %quiet, WORDS %other
  ret WORDS %y
}
define internal WORDS @fma(WORDS %a, WORDS %b, WORDS %c) {
  %x = call DOUBLES @value(WORDS %a)
  %y = call DOUBLES @value(WORDS %b)
  %z = call DOUBLES @value(WORDS %c)
  %product = fmul DOUBLES %x, %y
  %sum = fadd DOUBLES %product, %z
  %size = call DOUBLES @llvm.fabs(DOUBLES %sum)
  ; 2^-126 - 2^-151 is the least number that rounds up to 2^-126.
  %is.tiny = fcmp olt DOUBLES %size, splat (double 0x380FFFFFF0000000)
  %zero = fmul DOUBLES %sum, zeroinitializer
  %kept = select FLAGS %is.tiny, DOUBLES %zero, DOUBLES %sum
  %rounded = fptrunc DOUBLES %kept to FLOATS
  %bits = bitcast FLOATS %rounded to WORDS
  %is.invalid = fcmp uno FLOATS %rounded, zeroinitializer
  %own = select FLAGS %is.invalid, WORDS splat (i32 u0xFFC00000), WORDS %bits
  %after.c = call WORDS @nan.or(WORDS %c, WORDS %own)
  %after.b = call WORDS @nan.or(WORDS %b, WORDS %after.c)
  %after.a = call WORDS @nan.or(WORDS %a, WORDS %after.b)
  ret WORDS %after.a
}
define internal WORDS @fma.even(WORDS %a, WORDS %b, WORDS %c) {
  %x = shl WORDS %a, splat (i32 16)
  %y = shl WORDS %b, splat (i32 16)
  %sum = call WORDS @fma(WORDS %x, WORDS %y, WORDS %c)
  ret WORDS %sum
}
define internal WORDS @fma.odd(WORDS %a, WORDS %b, WORDS %c) {
  %x = and WORDS %a, splat (i32 u0xFFFF0000)
  %y = and WORDS %b, splat (i32 u0xFFFF0000)
  %sum = call WORDS @fma(WORDS %x, WORDS %y, WORDS %c)
  ret WORDS %sum
}
define internal FLOATS @soft.avx512bf16.dpbf16ps.512(FLOATS %c, <32 x i16> %a, <32 x i16> %b) {
  %x = bitcast <32 x i16> %a to WORDS
  %y = bitcast <32 x i16> %b to WORDS
  %z = bitcast FLOATS %c to WORDS
  %first = call WORDS @fma.odd(WORDS %x, WORDS %y, WORDS %z)
  %second = call WORDS @fma.even(WORDS %x, WORDS %y, WORDS %first)
  %sum = bitcast WORDS %second to FLOATS
  ret FLOATS %sum
}
define internal WORDS @soft.avx512.vpdpbusd.512(WORDS %c, <64 x i8> %a, <64 x i8> %b) {
  %x = bitcast <64 x i8> %a to WORDS
  %y = bitcast <64 x i8> %b to WORDS
  %sum = call WORDS @dot.us(WORDS %c, WORDS %x, WORDS %y)
  ret WORDS %sum
}
"""


def _byte_dot(signs: str) -> str:
    lines = [f"define internal WORDS @dot.{signs}(WORDS %sum0, WORDS %a, WORDS %b) {{"]
    for i in range(4):
        for x, sign in zip("ab", signs, strict=True):
            lines.append(f"%{x}.top{i} = shl WORDS %{x}, splat (i32 {24 - 8 * i})")
            shift = "ashr" if sign == "s" else "lshr"
            lines.append(f"%{x}{i} = {shift} WORDS %{x}.top{i}, splat (i32 24)")
        lines.append(f"%product{i} = mul WORDS %a{i}, %b{i}")
        lines.append(f"%sum{i + 1} = add WORDS %sum{i}, %product{i}")
    return "\n  ".join([*lines, "ret WORDS %sum4"]) + "\n}\n"


def _fill(text: str, **words: str) -> str:
    for word, meaning in words.items():
        text = text.replace(word, meaning)
    return text


def _library() -> str:
    parts = [_TILES, _FLOATS]
    for name in "tileloadd64", "tileloaddt164":
        parts.append(_fill(_MOVE, NAME=name, DIRECTION="ptr %register, ptr %memory"))
    parts.append(_fill(_MOVE, NAME="tilestored64", DIRECTION="ptr %memory, ptr %register"))
    parts.append(_fill(_PRODUCT, NAME="tdpbf16ps", STEP=_FLOAT_STEP, FINISH=_FLOAT_FINISH))
    for signs in "ss", "su", "us", "uu":
        product = _fill(_PRODUCT, NAME="tdpbSIGNSd", STEP=_BYTE_STEP, FINISH=_BYTE_FINISH)
        parts += [_byte_dot(signs), _fill(product, SIGNS=signs)]
    kinds = {"WORDS": "i32", "FLOATS": "float", "DOUBLES": "double", "FLAGS": "i1"}
    vectors = {word: f"<16 x {kind}>" for word, kind in kinds.items()}
    return _fill("".join(parts), ONE="splat (i32 u0x3F800000)", **vectors)


def without_amx(source: str) -> str:
    """For a module of one function, whose first block is `entry`."""
    if "@llvm.x86." not in source:
        return source
    source = source.replace("\nentry:", f"\nentry:{_STATE}", 1).replace("x bfloat>", "x i16>")
    source = re.sub(r"@llvm\.x86\.(ldtilecfg|tile\w+|tdp\w+)\(", r"@soft.\1(ptr %soft, ", source)
    source = re.sub(r"@llvm\.x86\.(avx512bf16|avx512\.vpdpbusd)", r"@soft.\1", source)
    return source.replace("%soft, )", "%soft)") + _library()


class _Pretended(Processor):
    def target(self, cores):
        return replace(super().target(cores), shuffle_reach=0)  # Those have no stand-in.


def pretend(patch, name):
    """Makes the CPU back end take this machine for one of `PROCESSORS`. Gives its LLVM sources."""
    sources, processor = [], _Pretended(**vars(PROCESSORS[name]))

    def compile_for_host(source, _):
        sources.append(source)
        return compile_object(without_amx(source), host("native"))

    patch.setattr(backend, "host", lambda isa: processor)
    patch.setattr(amx, "request_tiles", lambda: True)
    for module in amx, backend:
        patch.setattr(module, "compile_object", compile_for_host)
    return sources
