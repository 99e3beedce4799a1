"""What the codecs with a fixed list of words share: that list, sampled steps and packed rows."""
