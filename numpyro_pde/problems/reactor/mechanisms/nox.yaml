description: |-
  Nitric oxide and ozone, with two equilibria that relax in microseconds. Their forward rates
  are approximate, and matter little at that speed.
  The polynomials are from McBride, Gordon and Reno, NASA TM-4513 (1993), as Cantera ships them.
  The diffusivities are approximate, for nitrogen at 298 K.

units: {length: cm, quantity: molec, activation-energy: K}

phases:
- name: gas
  thermo: ideal-gas
  elements: [N, O]
  species: [NO, O3, NO2, O2, N2O4, N2O3, N2]
  kinetics: gas
  state: {T: 298.0, P: 1 atm, X: {NO: 1.0e-6, O3: 1.0e-6, N2: 0.999998}}

reactions:
- equation: NO + O3 => NO2 + O2
  rate-constant: {A: 3.0e-12, b: 0, Ea: 1500}
- equation: 2 NO2 <=> N2O4
  rate-constant: {A: 1.4e+4 m^3/mol/s, b: 0, Ea: 0}
- equation: NO + NO2 <=> N2O3
  rate-constant: {A: 4.5e+3 m^3/mol/s, b: 0, Ea: 0}

species:
- name: NO
  composition: {N: 1, O: 1}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [4.21859896, -4.63988124e-03, 1.10443049e-05, -9.34055507e-09, 2.80554874e-12,
      9845.09964, 2.28061001]
    - [3.26071234, 1.19101135e-03, -4.29122646e-07, 6.94481463e-11, -4.03295681e-15,
      9921.43132, 6.36900518]
    note: TPIS89
  diffusivity: 2.03e-5 m^2/s
- name: O3
  composition: {O: 3}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [3.40738221, 2.05379063e-03, 1.38486052e-05, -2.23311542e-08, 9.76073226e-12,
      1.58644979e+04, 8.2824758]
    - [12.3302914, -0.0119324783, 7.98741278e-06, -1.77194552e-09, 1.26075824e-13,
      1.26755831e+04, -40.8823374]
    note: L 5/90
  diffusivity: 1.7e-5 m^2/s
- name: NO2
  composition: {N: 1, O: 2}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [3.94403907, -1.58547444e-03, 1.66578984e-05, -2.04754478e-08, 7.83503265e-12,
      2896.59865, 6.31196225]
    - [4.88474429, 2.17241639e-03, -8.2807902e-07, 1.57477293e-10, -1.05110549e-14,
      2316.48462, -0.117357075]
    note: L 7/88
  diffusivity: 1.72e-5 m^2/s
- name: O2
  composition: {O: 2}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [3.78245636, -2.99673415e-03, 9.847302e-06, -9.68129508e-09, 3.24372836e-12,
      -1063.94356, 3.65767573]
    - [3.66096083, 6.56365523e-04, -1.41149485e-07, 2.05797658e-11, -1.29913248e-15,
      -1215.97725, 3.41536184]
    note: TPIS89
  diffusivity: 2.06e-5 m^2/s
- name: N2O4
  composition: {N: 2, O: 4}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [3.02002308, 0.0295904321, -3.01342458e-05, 1.42360407e-08, -2.44100049e-12,
      -640.040162, 11.8059606]
    - [11.5752899, 4.01616086e-03, -1.57178323e-06, 2.68274309e-10, -1.66922019e-14,
      -2921.91226, -31.9488439]
    note: TPIS89
  diffusivity: 1.2e-5 m^2/s
- name: N2O3
  composition: {N: 2, O: 3}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [5.81083964, 0.0143330962, -1.96208597e-05, 1.73060735e-08, -6.46553954e-12,
      8191.84453, 1.20461321]
    - [9.08583845, 3.3775633e-03, -1.3158389e-06, 2.30762329e-10, -1.47151267e-14,
      7271.60146, -15.5361904]
    note: L 4/90
  diffusivity: 1.3e-5 m^2/s
- name: N2
  composition: {N: 2}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [3.53100528, -1.23660987e-04, -5.02999437e-07, 2.43530612e-09, -1.40881235e-12,
      -1046.97628, 2.96747468]
    - [2.95257626, 1.39690057e-03, -4.92631691e-07, 7.86010367e-11, -4.60755321e-15,
      -923.948645, 5.87189252]
    note: TPIS78
