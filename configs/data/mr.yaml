# Movie Reviews (Socher et al. 2013), limited to 15 tokens by Wang and Wan (2018).
name: mr
preparation_version: 1
lines: whole
pretokenized: true
download:
  url: https://raw.githubusercontent.com/AAAAA-KAO/TextGeneration/4b429a3cbfc2bd9b6e2237c2d3dfc244b166c5d2/dataset
  files:
    train_negative.txt:
      path: mr15_cat0.txt
      sha256: 05b5622f78f3ed9d33bd918964b5d32c51b6db02a4af5f9086faeb6cb1a7c086
    train_positive.txt:
      path: mr15_cat1.txt
      sha256: 6ed02339c1c4ed6e6d6e166e1a0ee8580dd54fe51b62324f51955a12d8a672e2
    test_negative.txt:
      path: testdata/mr15_cat0_test.txt
      sha256: 397a54d140d0642604dde4f0ce6accb56c7894fb3d3dad246e2f9b9a0ebe78b8
    test_positive.txt:
      path: testdata/mr15_cat1_test.txt
      sha256: e2e74f3a6c6b48563b013f3ce67f125f31cce165a10b56c8076fc588801ce582
