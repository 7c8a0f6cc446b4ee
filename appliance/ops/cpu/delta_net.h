// Gated DeltaNet between its projections: the convolution, the delta rule and the gated norm.
#pragma once

#include "cpu/delta_arguments.h"
#include "cpu/machine.h"

namespace gemkiln {

// Steps are taken one at a time, so a row's result does not depend on how its sequence was cut.
void delta_net(const Machine& machine, const DeltaNet& net);

}  // namespace gemkiln
