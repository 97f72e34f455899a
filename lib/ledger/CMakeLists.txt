lfm_library(ledger PUBLIC lfm_model lfm_support)
