// An install replaces this with a record of how its library was built. See abi.hpp.
#pragma once
