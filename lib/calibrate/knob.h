#pragma once
#include <cstdlib>
#define KNOB(name, value) ([] { static const float v = getenv(name) ? (float)atof(getenv(name)) : (float)(value); return v; }())
