// The kind of card that the driver stands in for: a row of src/backend/cuda/cards.csv, or a small one of its own.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#include "machine.h"

struct CardModel {
  char title[64] = "Emulated GPU";
  // The multiprocessors are few, so that the shares of small matrices are long, and odd, so that the shares cut tiles.
  int architecture = 90, multiprocessors = 5, shared_kib = 227, l2_kib = 1024, memory_gib = 8, integrated = 0;

  static CardModel named(const char* name) {
    CardModel model;
    if (!name) return model;
    std::ifstream table(CARD_TABLE);
    std::string format = std::string(name) + ",%63[^,],%d,%d,%d,%d,%d,%d";
    for (std::string row; getline(table, row);)
      if (sscanf(row.c_str(), format.c_str(), model.title, &model.architecture, &model.multiprocessors, &model.shared_kib,
                 &model.l2_kib, &model.memory_gib, &model.integrated) == 7)
        return model;
    fail("EMULATED_CARD names no card of the table");
  }
};
