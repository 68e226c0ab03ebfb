description: |-
  Formaldehyde, methanol and methyl formate. These reactions need a catalyst at this temperature,
  so the rates are illustrative: they are chosen to act within seconds.
  The polynomials are from McBride, Gordon and Reno, NASA TM-4513 (1993), as Cantera ships them.
  The diffusivities are approximate, for nitrogen at 298 K.

units: {length: m, quantity: mol, activation-energy: kJ/mol}

phases:
- name: gas
  thermo: ideal-gas
  elements: [C, H, N, O]
  species: [CH2O, H2, CH3OH, CO, HCOOCH3, N2]
  kinetics: gas
  state: {T: 600.0, P: 1 atm, X: {CH2O: 0.01, H2: 0.01, N2: 0.98}}

reactions:
- equation: CH2O + H2 <=> CH3OH
  rate-constant: {A: 4500, b: 0, Ea: 40}
- equation: CH2O => CO + H2
  rate-constant: {A: 2.0e+4, b: 0, Ea: 60}
- equation: CH3OH + CO => HCOOCH3
  rate-constant: {A: 9000, b: 0, Ea: 40}

species:
- name: CH2O
  composition: {H: 2, C: 1, O: 1}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [4.79372315, -9.90833369e-03, 3.73220008e-05, -3.79285261e-08, 1.31772652e-11,
      -1.43089567e+04, 0.6028129]
    - [3.16952654, 6.19320583e-03, -2.25056377e-06, 3.6597568e-10, -2.2014947e-14,
      -1.44784444e+04, 6.04209449]
    note: L 8/88
  diffusivity: 1.54e-5 m^2/s
- name: H2
  composition: {H: 2}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [2.34433112, 7.98052075e-03, -1.9478151e-05, 2.01572094e-08, -7.37611761e-12,
      -917.935173, 0.683010238]
    - [2.93286579, 8.26607967e-04, -1.46402335e-07, 1.54100359e-11, -6.88804432e-16,
      -813.065597, -1.02432887]
    note: TPIS78
  diffusivity: 7.71e-5 m^2/s
- name: CH3OH
  composition: {C: 1, H: 4, O: 1}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [5.71539582, -0.0152309129, 6.52441155e-05, -7.10806889e-08, 2.61352698e-11,
      -2.56427656e+04, -1.50409823]
    - [3.60134486, 0.0102430954, -3.59985517e-06, 5.72505986e-10, -3.3911764e-14,
      -2.5997191e+04, 4.70512253]
    note: L 8/88
  diffusivity: 1.52e-5 m^2/s
- name: CO
  composition: {C: 1, O: 1}
  thermo:
    model: NASA7
    temperature-ranges: [200.0, 1000.0, 6000.0]
    data:
    - [3.57953347, -6.1035368e-04, 1.01681433e-06, 9.07005884e-10, -9.04424499e-13,
      -1.4344086e+04, 3.50840928]
    - [3.04848583, 1.35172818e-03, -4.85794075e-07, 7.88536486e-11, -4.69807489e-15,
      -1.42661171e+04, 6.0170979]
    note: TPIS79
  diffusivity: 2.04e-5 m^2/s
- name: HCOOCH3
  composition: {C: 2, H: 4, O: 2}
  thermo: {model: constant-cp} # a placeholder: no reversible reaction has this species
  diffusivity: 1.2e-5 m^2/s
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
