// A Hub repository at one commit, served from the local Hub cache where that has the file.
#pragma once

#include "lib/hub/hub_name.h"
#include "lib/hub/location.h"
#include "lib/hub/settings.h"

namespace lfm {

Location locate_repository(const HubName& name, const HubSettings& settings);

}  // namespace lfm
