"""The tool that writes docs/signatures.md. `make lint` checks the page itself."""

import runpy

import pytest

from tests.helpers import ROOT

pytest.importorskip("tree_sitter_cpp", reason="it is in the `lint` group")

Header = runpy.run_path(str(ROOT / "tools/write_signatures.py"))["Header"]

SOURCE = b"""// What it is for.
#pragma once

namespace gpumem {

namespace detail {
struct Hidden {};
}  // namespace detail

// A ring.
template <u32 Stages>
class Ring {
  static_assert(Stages > 0, "hidden");
  u32 hidden_;

 public:
  // NOLINTNEXTLINE(hidden)
  GPUMEM_DEVICE Ring(u32 stage) : hidden_(stage) {}

  struct Cursor {
    u32 stage = 0;  // From 0.
  };

#ifdef DEBUG
  GPUMEM_DEVICE void stop() const { asm volatile("trap%0;" ::GPUMEM_TEXT(kText)); }
#endif

 protected:
  // Hidden too.
  void hide();
};

}  // namespace gpumem
"""
EXPECTED = """
## `ring.cuh`

```cpp
// What it is for.

// A ring.
template <u32 Stages>
class Ring {
 public:
  GPUMEM_DEVICE Ring(u32 stage);

  struct Cursor {
    u32 stage = 0;  // From 0.
  };

  GPUMEM_DEVICE void stop() const;
};
```
"""


def test_a_section_has_what_is_public_without_its_bodies():
    assert Header("ring.cuh", SOURCE).section() == EXPECTED


def test_what_cannot_be_read_is_an_error_and_not_a_gap():
    with pytest.raises(ValueError, match=r"ring\.cuh:10: cannot read"):
        Header("ring.cuh", SOURCE.replace(b"// A ring.", b"DECLARE_RING(4);")).section()
