// Prints where a model's bytes are, from its headers alone.
#include "lib/ledger/ledger.h"

#include <iostream>

#include "lib/model/checkpoint.h"

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: ledger SOURCE\n";
    return 2;
  }
  try {
    const lfm::Checkpoint checkpoint = lfm::open_checkpoint(argv[1]);
    const lfm::Ledger ledger = lfm::make_ledger(checkpoint.tensors, lfm::Hints::of(checkpoint));
    for (const lfm::RoleEntry& role : ledger.roles) std::cout << role.name << ": " << role.bytes << " bytes\n";
    if (ledger.total.value) std::cout << *ledger.total.value << " parameters\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 2;
  }
}
