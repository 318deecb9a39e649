// Compiled once per instruction set, with QCOMPILE_TARGET and QCOMPILE_ISA_HEADER naming it.
#include "runtime/program.h"
#include "sampling/vector_scans.h"

namespace qcompile {

extern const Target QCOMPILE_TARGET{run, pack, unpack, kScans};

}  // namespace qcompile
