// CUDA's runtime wheel includes this header but does not ship it. Host-only code needs nothing from it.
#pragma once
