# Associated Press articles (Lau et al. 2017), split into sentences as in the TA-VAE paper.
name: apnews
preparation_version: 1
lines: documents
pretokenized: true
download:
  url: https://raw.githubusercontent.com/YatinChaudhary/NCLM/56bc5dd40b7ed811f71507391f268bac50d3dced/datasets/apnews
  folder: apnews
  files:
    train.txt:
      path: train.txt
      git_blob: db59223ba3fbcbc06cad7bc7f8ddfaf7cdff8154
    valid.txt:
      path: val.txt
      sha256: 0397568c6e7481cbb07da68109ca395c13e94e7c4d9b97c1421ff436661ee119
    test.txt:
      path: test.txt
      sha256: 923d7f15912f19b3ca7cc40d3252c351ca11a8d58307e74ee507144b1e8a3019
