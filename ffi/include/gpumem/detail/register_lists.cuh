// PTX names every register of a wide operand. GPUMEM_REGISTERS_n is the text "%0, ..., %(n - 1)",
// and GPUMEM_BIND_n binds those operands to n elements of an array, from index i on.
#pragma once

// clang-format off
#define GPUMEM_REGISTERS_1 "%0"
#define GPUMEM_REGISTERS_2 GPUMEM_REGISTERS_1 ", %1"
#define GPUMEM_REGISTERS_4 GPUMEM_REGISTERS_2 ", %2, %3"
#define GPUMEM_REGISTERS_8 GPUMEM_REGISTERS_4 ", %4, %5, %6, %7"
#define GPUMEM_REGISTERS_16 GPUMEM_REGISTERS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define GPUMEM_REGISTERS_32 GPUMEM_REGISTERS_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GPUMEM_REGISTERS_48 GPUMEM_REGISTERS_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define GPUMEM_REGISTERS_64 GPUMEM_REGISTERS_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GPUMEM_REGISTERS_80 GPUMEM_REGISTERS_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define GPUMEM_REGISTERS_96 GPUMEM_REGISTERS_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define GPUMEM_REGISTERS_112 GPUMEM_REGISTERS_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define GPUMEM_REGISTERS_128 GPUMEM_REGISTERS_112 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// NOLINTBEGIN(bugprone-macro-parentheses): `as` is an asm constraint.
#define GPUMEM_BIND_1(as, v, i) as((v)[i])
#define GPUMEM_BIND_2(as, v, i) GPUMEM_BIND_1(as, v, i), GPUMEM_BIND_1(as, v, (i) + 1)
#define GPUMEM_BIND_4(as, v, i) GPUMEM_BIND_2(as, v, i), GPUMEM_BIND_2(as, v, (i) + 2)
#define GPUMEM_BIND_8(as, v, i) GPUMEM_BIND_4(as, v, i), GPUMEM_BIND_4(as, v, (i) + 4)
#define GPUMEM_BIND_16(as, v, i) GPUMEM_BIND_8(as, v, i), GPUMEM_BIND_8(as, v, (i) + 8)
#define GPUMEM_BIND_32(as, v, i) GPUMEM_BIND_16(as, v, i), GPUMEM_BIND_16(as, v, (i) + 16)
#define GPUMEM_BIND_48(as, v, i) GPUMEM_BIND_32(as, v, i), GPUMEM_BIND_16(as, v, (i) + 32)
#define GPUMEM_BIND_64(as, v, i) GPUMEM_BIND_32(as, v, i), GPUMEM_BIND_32(as, v, (i) + 32)
#define GPUMEM_BIND_80(as, v, i) GPUMEM_BIND_64(as, v, i), GPUMEM_BIND_16(as, v, (i) + 64)
#define GPUMEM_BIND_96(as, v, i) GPUMEM_BIND_64(as, v, i), GPUMEM_BIND_32(as, v, (i) + 64)
#define GPUMEM_BIND_112(as, v, i) GPUMEM_BIND_96(as, v, i), GPUMEM_BIND_16(as, v, (i) + 96)
#define GPUMEM_BIND_128(as, v, i) GPUMEM_BIND_96(as, v, i), GPUMEM_BIND_32(as, v, (i) + 96)
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on
