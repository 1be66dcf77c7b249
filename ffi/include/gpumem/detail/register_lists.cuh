// PTX names every register of a wide operand. GPUMEM_REGISTERS_n is the text "%0, ..., %(n - 1)",
// and GPUMEM_BIND_n binds those operands to n elements of an array, from index i on.
#pragma once

// clang-format off
#define GPUMEM_REGISTERS_1 "%0"
#define GPUMEM_REGISTERS_2 GPUMEM_REGISTERS_1 ", %1"
#define GPUMEM_REGISTERS_4 GPUMEM_REGISTERS_2 ", %2, %3"
#define GPUMEM_REGISTERS_8 GPUMEM_REGISTERS_4 ", %4, %5, %6, %7"
#define GPUMEM_REGISTERS_12 GPUMEM_REGISTERS_8 ", %8, %9, %10, %11"
#define GPUMEM_REGISTERS_16 GPUMEM_REGISTERS_12 ", %12, %13, %14, %15"
#define GPUMEM_REGISTERS_20 GPUMEM_REGISTERS_16 ", %16, %17, %18, %19"
#define GPUMEM_REGISTERS_24 GPUMEM_REGISTERS_20 ", %20, %21, %22, %23"
#define GPUMEM_REGISTERS_28 GPUMEM_REGISTERS_24 ", %24, %25, %26, %27"
#define GPUMEM_REGISTERS_32 GPUMEM_REGISTERS_28 ", %28, %29, %30, %31"
#define GPUMEM_REGISTERS_36 GPUMEM_REGISTERS_32 ", %32, %33, %34, %35"
#define GPUMEM_REGISTERS_40 GPUMEM_REGISTERS_36 ", %36, %37, %38, %39"
#define GPUMEM_REGISTERS_44 GPUMEM_REGISTERS_40 ", %40, %41, %42, %43"
#define GPUMEM_REGISTERS_48 GPUMEM_REGISTERS_44 ", %44, %45, %46, %47"
#define GPUMEM_REGISTERS_52 GPUMEM_REGISTERS_48 ", %48, %49, %50, %51"
#define GPUMEM_REGISTERS_56 GPUMEM_REGISTERS_52 ", %52, %53, %54, %55"
#define GPUMEM_REGISTERS_60 GPUMEM_REGISTERS_56 ", %56, %57, %58, %59"
#define GPUMEM_REGISTERS_64 GPUMEM_REGISTERS_60 ", %60, %61, %62, %63"
#define GPUMEM_REGISTERS_68 GPUMEM_REGISTERS_64 ", %64, %65, %66, %67"
#define GPUMEM_REGISTERS_72 GPUMEM_REGISTERS_68 ", %68, %69, %70, %71"
#define GPUMEM_REGISTERS_76 GPUMEM_REGISTERS_72 ", %72, %73, %74, %75"
#define GPUMEM_REGISTERS_80 GPUMEM_REGISTERS_76 ", %76, %77, %78, %79"
#define GPUMEM_REGISTERS_84 GPUMEM_REGISTERS_80 ", %80, %81, %82, %83"
#define GPUMEM_REGISTERS_88 GPUMEM_REGISTERS_84 ", %84, %85, %86, %87"
#define GPUMEM_REGISTERS_92 GPUMEM_REGISTERS_88 ", %88, %89, %90, %91"
#define GPUMEM_REGISTERS_96 GPUMEM_REGISTERS_92 ", %92, %93, %94, %95"
#define GPUMEM_REGISTERS_100 GPUMEM_REGISTERS_96 ", %96, %97, %98, %99"
#define GPUMEM_REGISTERS_104 GPUMEM_REGISTERS_100 ", %100, %101, %102, %103"
#define GPUMEM_REGISTERS_108 GPUMEM_REGISTERS_104 ", %104, %105, %106, %107"
#define GPUMEM_REGISTERS_112 GPUMEM_REGISTERS_108 ", %108, %109, %110, %111"
#define GPUMEM_REGISTERS_116 GPUMEM_REGISTERS_112 ", %112, %113, %114, %115"
#define GPUMEM_REGISTERS_120 GPUMEM_REGISTERS_116 ", %116, %117, %118, %119"
#define GPUMEM_REGISTERS_124 GPUMEM_REGISTERS_120 ", %120, %121, %122, %123"
#define GPUMEM_REGISTERS_128 GPUMEM_REGISTERS_124 ", %124, %125, %126, %127"

// NOLINTBEGIN(bugprone-macro-parentheses): `as` is an asm constraint.
#define GPUMEM_BIND_1(as, v, i) as((v)[i])
#define GPUMEM_BIND_2(as, v, i) GPUMEM_BIND_1(as, v, i), GPUMEM_BIND_1(as, v, (i) + 1)
#define GPUMEM_BIND_4(as, v, i) GPUMEM_BIND_2(as, v, i), GPUMEM_BIND_2(as, v, (i) + 2)
#define GPUMEM_BIND_8(as, v, i) GPUMEM_BIND_4(as, v, i), GPUMEM_BIND_4(as, v, (i) + 4)
#define GPUMEM_BIND_12(as, v, i) GPUMEM_BIND_8(as, v, i), GPUMEM_BIND_4(as, v, (i) + 8)
#define GPUMEM_BIND_16(as, v, i) GPUMEM_BIND_12(as, v, i), GPUMEM_BIND_4(as, v, (i) + 12)
#define GPUMEM_BIND_20(as, v, i) GPUMEM_BIND_16(as, v, i), GPUMEM_BIND_4(as, v, (i) + 16)
#define GPUMEM_BIND_24(as, v, i) GPUMEM_BIND_20(as, v, i), GPUMEM_BIND_4(as, v, (i) + 20)
#define GPUMEM_BIND_28(as, v, i) GPUMEM_BIND_24(as, v, i), GPUMEM_BIND_4(as, v, (i) + 24)
#define GPUMEM_BIND_32(as, v, i) GPUMEM_BIND_28(as, v, i), GPUMEM_BIND_4(as, v, (i) + 28)
#define GPUMEM_BIND_36(as, v, i) GPUMEM_BIND_32(as, v, i), GPUMEM_BIND_4(as, v, (i) + 32)
#define GPUMEM_BIND_40(as, v, i) GPUMEM_BIND_36(as, v, i), GPUMEM_BIND_4(as, v, (i) + 36)
#define GPUMEM_BIND_44(as, v, i) GPUMEM_BIND_40(as, v, i), GPUMEM_BIND_4(as, v, (i) + 40)
#define GPUMEM_BIND_48(as, v, i) GPUMEM_BIND_44(as, v, i), GPUMEM_BIND_4(as, v, (i) + 44)
#define GPUMEM_BIND_52(as, v, i) GPUMEM_BIND_48(as, v, i), GPUMEM_BIND_4(as, v, (i) + 48)
#define GPUMEM_BIND_56(as, v, i) GPUMEM_BIND_52(as, v, i), GPUMEM_BIND_4(as, v, (i) + 52)
#define GPUMEM_BIND_60(as, v, i) GPUMEM_BIND_56(as, v, i), GPUMEM_BIND_4(as, v, (i) + 56)
#define GPUMEM_BIND_64(as, v, i) GPUMEM_BIND_60(as, v, i), GPUMEM_BIND_4(as, v, (i) + 60)
#define GPUMEM_BIND_68(as, v, i) GPUMEM_BIND_64(as, v, i), GPUMEM_BIND_4(as, v, (i) + 64)
#define GPUMEM_BIND_72(as, v, i) GPUMEM_BIND_68(as, v, i), GPUMEM_BIND_4(as, v, (i) + 68)
#define GPUMEM_BIND_76(as, v, i) GPUMEM_BIND_72(as, v, i), GPUMEM_BIND_4(as, v, (i) + 72)
#define GPUMEM_BIND_80(as, v, i) GPUMEM_BIND_76(as, v, i), GPUMEM_BIND_4(as, v, (i) + 76)
#define GPUMEM_BIND_84(as, v, i) GPUMEM_BIND_80(as, v, i), GPUMEM_BIND_4(as, v, (i) + 80)
#define GPUMEM_BIND_88(as, v, i) GPUMEM_BIND_84(as, v, i), GPUMEM_BIND_4(as, v, (i) + 84)
#define GPUMEM_BIND_92(as, v, i) GPUMEM_BIND_88(as, v, i), GPUMEM_BIND_4(as, v, (i) + 88)
#define GPUMEM_BIND_96(as, v, i) GPUMEM_BIND_92(as, v, i), GPUMEM_BIND_4(as, v, (i) + 92)
#define GPUMEM_BIND_100(as, v, i) GPUMEM_BIND_96(as, v, i), GPUMEM_BIND_4(as, v, (i) + 96)
#define GPUMEM_BIND_104(as, v, i) GPUMEM_BIND_100(as, v, i), GPUMEM_BIND_4(as, v, (i) + 100)
#define GPUMEM_BIND_108(as, v, i) GPUMEM_BIND_104(as, v, i), GPUMEM_BIND_4(as, v, (i) + 104)
#define GPUMEM_BIND_112(as, v, i) GPUMEM_BIND_108(as, v, i), GPUMEM_BIND_4(as, v, (i) + 108)
#define GPUMEM_BIND_116(as, v, i) GPUMEM_BIND_112(as, v, i), GPUMEM_BIND_4(as, v, (i) + 112)
#define GPUMEM_BIND_120(as, v, i) GPUMEM_BIND_116(as, v, i), GPUMEM_BIND_4(as, v, (i) + 116)
#define GPUMEM_BIND_124(as, v, i) GPUMEM_BIND_120(as, v, i), GPUMEM_BIND_4(as, v, (i) + 120)
#define GPUMEM_BIND_128(as, v, i) GPUMEM_BIND_124(as, v, i), GPUMEM_BIND_4(as, v, (i) + 124)
// NOLINTEND(bugprone-macro-parentheses)

// Calls X for each width of a wgmma, with the numbers of the eight operands that follow its
// accumulators. The first of those is also the number of accumulators.
#define GPUMEM_FOR_EACH_WGMMA_WIDTH(X) \
  X(8, 4, 5, 6, 7, 8, 9, 10, 11) \
  X(16, 8, 9, 10, 11, 12, 13, 14, 15) \
  X(24, 12, 13, 14, 15, 16, 17, 18, 19) \
  X(32, 16, 17, 18, 19, 20, 21, 22, 23) \
  X(40, 20, 21, 22, 23, 24, 25, 26, 27) \
  X(48, 24, 25, 26, 27, 28, 29, 30, 31) \
  X(56, 28, 29, 30, 31, 32, 33, 34, 35) \
  X(64, 32, 33, 34, 35, 36, 37, 38, 39) \
  X(72, 36, 37, 38, 39, 40, 41, 42, 43) \
  X(80, 40, 41, 42, 43, 44, 45, 46, 47) \
  X(88, 44, 45, 46, 47, 48, 49, 50, 51) \
  X(96, 48, 49, 50, 51, 52, 53, 54, 55) \
  X(104, 52, 53, 54, 55, 56, 57, 58, 59) \
  X(112, 56, 57, 58, 59, 60, 61, 62, 63) \
  X(120, 60, 61, 62, 63, 64, 65, 66, 67) \
  X(128, 64, 65, 66, 67, 68, 69, 70, 71) \
  X(136, 68, 69, 70, 71, 72, 73, 74, 75) \
  X(144, 72, 73, 74, 75, 76, 77, 78, 79) \
  X(152, 76, 77, 78, 79, 80, 81, 82, 83) \
  X(160, 80, 81, 82, 83, 84, 85, 86, 87) \
  X(168, 84, 85, 86, 87, 88, 89, 90, 91) \
  X(176, 88, 89, 90, 91, 92, 93, 94, 95) \
  X(184, 92, 93, 94, 95, 96, 97, 98, 99) \
  X(192, 96, 97, 98, 99, 100, 101, 102, 103) \
  X(200, 100, 101, 102, 103, 104, 105, 106, 107) \
  X(208, 104, 105, 106, 107, 108, 109, 110, 111) \
  X(216, 108, 109, 110, 111, 112, 113, 114, 115) \
  X(224, 112, 113, 114, 115, 116, 117, 118, 119) \
  X(232, 116, 117, 118, 119, 120, 121, 122, 123) \
  X(240, 120, 121, 122, 123, 124, 125, 126, 127) \
  X(248, 124, 125, 126, 127, 128, 129, 130, 131) \
  X(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on
